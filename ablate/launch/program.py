"""Executes one run that is the user's own program, and copies its log's metrics into the run's folder."""

import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

from ablate.errors import InputError
from ablate.launch import stalls
from ablate.launch.program_log import ProgramLog, log_tail
from ablate.launch.programs import GRACE_SECONDS
from ablate.launch.provenance import provenance
from ablate.planning.commands import CommandJob
from ablate.records.run_folder import OUTPUT_FOLLOWS, RESULTS, Outcome

POLL_SECONDS = 0.1


def execute(job: CommandJob, environment: dict[str, str], gpu_names: list[str]) -> None:
    """The run stays pending if the launcher stops it. Its folder must be claimed."""
    folder, log = job.folder(), ProgramLog(job)
    if folder.outcome().status in RESULTS:
        return  # Another command finished this run while we waited for its lock.
    if changed := job.changed_files():
        folder.end(Outcome("failed", f"{changed[0]} changed after the sweep started. Run the sweep again."))
        return
    if log.was_misread():
        _record_config(job)
    else:
        _prepare_folder(job, gpu_names)
        if not _run(job, environment, log):
            return
    try:
        folder.end(log.outcome())
    except InputError as error:
        folder.end(Outcome("failed", f"{error}{OUTPUT_FOLLOWS}{log_tail(folder.log)}"))


def _run(job: CommandJob, environment: dict[str, str], log: ProgramLog) -> bool:
    """Return whether the program ended by itself."""
    words = [job.filled(word) for word in job.config.words()]
    with job.folder().log.open("a") as file:
        print(f"Running in {job.working_folder}: {shlex.join(words)}", file=file, flush=True)
        program = subprocess.Popen(
            words,
            cwd=job.working_folder,
            env=environment | {name: job.filled(value) for name, value in job.config.env.items()},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    started = time.monotonic()
    try:
        while program.poll() is None:
            if select.select([sys.stdin], [], [], POLL_SECONDS)[0]:  # The launcher has closed the pipe.
                return False
            log.follow()
    finally:
        _stop(program)
    log.note(exit=program.returncode, seconds=time.monotonic() - started)
    return True


def _prepare_folder(job: CommandJob, gpu_names: list[str]) -> None:
    folder = job.folder()
    # What an earlier attempt left could be read as this one's log, or make the program resume without being asked to.
    if folder.is_superseded() or not job.config.resume:
        if folder.output.exists():
            shutil.rmtree(folder.output)
        with suppress(FileNotFoundError):
            folder.log.replace(folder.log.with_name("log.previous.txt"))
    folder.reopen()
    folder.write("trainer", {})
    folder.clear()
    folder.output.mkdir(exist_ok=True)
    stalls.register(folder)
    # The versions of ablate's own libraries say nothing about another program.
    gpu = ", ".join(sorted(set(gpu_names))) or None
    folder.write("provenance", provenance(gpu, "") | {"versions": {}, "devices": len(gpu_names) or 1})
    _record_config(job)


def _record_config(job: CommandJob) -> None:
    config = {"command": job.config.model_dump(mode="json")}
    job.folder().write("config", {"id": job.run_id, "seed": job.seed, "config": config, "hashed": job.hashed})


def _stop(program: "subprocess.Popen[bytes]") -> None:
    """Ask first, so that a trainer can release its GPUs. The supervisor then kills what left the process group."""
    with suppress(ProcessLookupError, PermissionError):
        if program.poll() is None:
            os.killpg(program.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                program.wait(GRACE_SECONDS)
        os.killpg(program.pid, signal.SIGKILL)


def main() -> None:
    request = json.loads(sys.stdin.readline())
    job = CommandJob.model_validate(request["job"])
    os.chdir(Path(job.working_folder))  # The provenance has the state of this folder's git repository.
    with nullcontext() if request["is_claimed"] else job.folder().claim():
        try:
            execute(job, request["environment"], request["gpu_names"])
        except OSError as error:
            job.folder().end(Outcome("failed", f"The program could not be run: {error}."))
