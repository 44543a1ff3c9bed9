"""Starts and stops users' programs on this machine. Each has a worker, which nothing that it started outlives."""

import json
import os
import select
import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ablate import machine, processes
from ablate.errors import InputError
from ablate.planning.commands import CommandJob
from ablate.spec.command import RUN

GRACE_SECONDS = 5
"""How long a program has to exit after SIGTERM."""


class Programs:
    def __init__(self) -> None:
        self._workers: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, job: CommandJob, gpus: Sequence[str], *, is_claimed: bool = False) -> None:
        """`is_claimed` says that the caller holds the lock of the run's folder."""
        request = {
            "job": job.model_dump(mode="json"),
            "environment": _environment(job, gpus),
            "gpu_names": machine.gpu_names(gpus),
            "is_claimed": is_claimed,
        }
        self._workers[job.run_id] = worker = processes.start_module("ablate.launch.program", supervised=True)
        assert worker.stdin
        with suppress(BrokenPipeError):  # Its exit code reports it.
            worker.stdin.write(json.dumps(request).encode() + b"\n")

    def wait(self, timeout: float) -> dict[str, Any]:
        """The id of a run that has ended and its worker's exit code, or nothing if none ends in time."""
        # A worker prints nothing, so its stdout becomes readable when it exits.
        run_ids = {worker.stdout: run_id for run_id, worker in self._workers.items() if worker.stdout}
        for pipe in select.select(list(run_ids), [], [], timeout)[0]:
            self._workers[run_ids[pipe]].wait()
            return {"run": run_ids[pipe], "exit": processes.stop(self._workers.pop(run_ids[pipe]))}
        return {}

    def cancel(self, run_id: str) -> None:
        if (worker := self._workers.get(run_id)) and worker.stdin:
            worker.stdin.close()

    def close(self) -> None:
        for run_id in self._workers:
            self.cancel(run_id)
        while self._workers:
            processes.stop(self._workers.popitem()[1], GRACE_SECONDS + 1)


class ProgramHost(Programs):
    """Runs one program on a node of a Ray cluster, with the GPUs that Ray gave this process."""

    def launch(self, job: CommandJob, marker: str) -> None:
        """`marker` is a file that the launcher has just made in the run's folder."""
        if not os.path.exists(marker) or not os.path.isdir(job.working_folder):
            raise InputError(
                f"the node {socket.gethostname()} does not share {job.out} and {job.working_folder} with the launcher. "
                "To run a command on Ray, both must be at the same path on every node."
            )
        check_program(job)
        # These would make a trainer that uses Ray act as a part of the job that is launching it.
        for name in ("RAY_ADDRESS", "RAY_JOB_ID", "RAY_RAYLET_PID"):
            os.environ.pop(name, None)
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if job.config.gpus else []
        self.start(job, gpus, is_claimed=True)


def check_program(job: CommandJob) -> None:
    name, search_path = job.config.run[0], job.config.env.get("PATH")
    if not shutil.which(str(Path(job.working_folder, name)) if "/" in name else name, path=search_path):
        is_file = os.path.isfile(Path(job.working_folder, name))
        advice = f"Name its interpreter first, as in [python, {name}]." if is_file else "Give its full path."
        raise InputError(f"there is no program {name!r} on the PATH. {advice}", keys=[RUN])


def _environment(job: CommandJob, gpus: Sequence[str]) -> Mapping[str, str]:
    defaults = {"PYTHONUNBUFFERED": "1"}  # So that the log can be followed, and has its last lines after a crash.
    if not gpus:
        defaults["OMP_NUM_THREADS"] = str(job.config.cpus)
    if job.config.gpus is None:
        return defaults | os.environ
    if gpus:
        defaults["RAY_ADDRESS"] = "local"  # A trainer that joined another run's Ray would use that run's GPUs.
    return defaults | os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
