"""Runs jobs on this machine, as many at once as its cores, memory and GPUs allow."""

import importlib.util
import json
import select
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablate import machine, processes
from ablate.config import RunConfig
from ablate.errors import InputError, LauncherError
from ablate.planning.job import Job
from ablate.records.run_folder import Outcome
from ablate.spec import model_source
from ablate.tasks import row_cache
from ablate.terminal import tell

POLL_SECONDS = 0.5
NO_VLLM = "rollout.engine is vllm, but vLLM is not installed{where}. Install the `vllm` extra: pip install '.[vllm]'"


@dataclass(frozen=True)
class Need:
    cores: int
    memory: int
    gpus: int


class Pool:
    """Who holds which part of the machine."""

    def __init__(self, cores: int, memory: int, gpus: Sequence[str], most_jobs: int | None) -> None:
        self._cores, self._memory, self._gpus, self._most_jobs = cores, memory, gpus, most_jobs
        self.holders: dict[str, tuple[Need, list[str]]] = {}

    def admit(self, run_id: str, need: Need) -> bool:
        """A job that wants more cores or memory than the machine has is still tried, alone."""
        needs = [need, *(held for held, _ in self.holders.values())]
        free_gpus = [gpu for gpu in self._gpus if all(gpu not in held for _, held in self.holders.values())]
        fits = (
            sum(each.cores for each in needs) <= self._cores
            and sum(each.memory for each in needs) <= self._memory
            and len(needs) <= (self._most_jobs or len(needs))
        )
        if (self.holders and not fits) or need.gpus > len(free_gpus):
            return False
        self.holders[run_id] = need, free_gpus[: need.gpus]
        return True


class LocalLauncher:
    def __init__(self, most_jobs: int | None = None, meanwhile: Callable[[], object] = tuple) -> None:
        """`meanwhile` is called while another process imports torch and checks a model."""
        self._most_jobs = most_jobs
        self._meanwhile = meanwhile
        self._memory: dict[str, int] = {}
        self._handed_over: set[str] = set()
        self._told: set[str] = set()
        self._waiting: deque[Job] = deque()
        self._cancelled: set[str] = set()
        self._parent: subprocess.Popen[bytes] | None = None

    def has_gpus(self) -> bool:
        return bool(machine.gpus())

    def check(self, job: Job) -> None:
        check_machine(job.config)
        self.check_model(job, weights=job.needs_weights)

    def check_model(self, job: Job, *, weights: bool) -> None:
        """Check the model against the data. Without `weights`, a hub model's weights are not downloaded."""
        if _shape(job) not in self._memory:
            if job.model.hub_name:
                model_source.fetch(job.model, weights=weights)
            with tempfile.TemporaryDirectory(prefix="ablate-") as scratch:
                row_cache.give(Path(scratch), self._handed_over)
                self._send("check", job=job.model_dump(mode="json"), rows=scratch)
                self._meanwhile()
                reply = self._receive(None)
            if "error" in reply:
                raise InputError(reply["error"], keys=reply["keys"])
            self._memory[_shape(job)] = reply["memory"]
            for note in (each for each in reply["notes"] if each not in self._told):
                tell(note)
                self._told.add(note)

    def run(self, jobs: Sequence[Job], deadline: float) -> Iterator[tuple[list[str], str | None]]:
        pool = Pool(machine.cores(), machine.free_memory(), machine.gpus(), self._most_jobs)
        self._waiting, self._cancelled, by_id = deque(jobs), set(), {job.run_id: job for job in jobs}
        while True:
            waiting = self._waiting
            while waiting and time.monotonic() < deadline and pool.admit(waiting[0].run_id, self._need(waiting[0])):
                job = waiting.popleft()
                self._send("train", job=job.model_dump(mode="json"), gpus=pool.holders[job.run_id][1])
            if not pool.holders:
                return
            reply = self._receive(POLL_SECONDS)
            if reply:
                del pool.holders[reply["run"]]
                if reply["run"] in self._cancelled:
                    reply = {}
                elif reply["exit"]:
                    _record_crash(by_id[reply["run"]], reply["exit"])
            yield list(pool.holders), reply.get("run")

    def cancel(self, run_id: str) -> None:
        self._waiting = deque(job for job in self._waiting if job.run_id != run_id)
        self._cancelled.add(run_id)
        self._send("cancel", run=run_id)

    def close(self) -> None:
        if self._parent:
            processes.stop(self._parent, patience=1)
            self._parent = None
            self._handed_over.clear()

    def _need(self, job: Job) -> Need:
        train = job.config.train
        return Need(train.ranks * train.threads, train.ranks * self._memory[_shape(job)], _gpus(job.config))

    def _send(self, action: str, **details: Any) -> None:
        self._parent = self._parent or processes.start_module("ablate.launch.fork_server")
        order = {"do": action, **details}
        assert self._parent.stdin
        with suppress(BrokenPipeError):  # The next read reports it.
            self._parent.stdin.write(json.dumps(order).encode() + b"\n")

    def _receive(self, timeout: float | None) -> dict[str, Any]:
        assert self._parent
        assert self._parent.stdout
        if not select.select([self._parent.stdout], [], [], timeout)[0]:
            return {}
        if not (line := self._parent.stdout.readline()):
            raise LauncherError(f"the process that starts the runs {processes.ending(self._parent.wait())}.")
        reply: dict[str, Any] = json.loads(line)
        return reply


def check_machine(config: RunConfig) -> None:
    if (wanted := _gpus(config)) > len(machine.gpus()):
        raise InputError(
            f"train.device is cuda and train.ranks is {wanted}, but torch has {len(machine.gpus())} GPUs.",
            keys=["train.device", "train.ranks"],
        )
    if config.rollout.engine == "vllm" and not importlib.util.find_spec("vllm"):
        raise InputError(NO_VLLM.format(where=""), keys=["rollout.engine"])


def _gpus(config: RunConfig) -> int:
    return config.train.ranks if config.train.device == "cuda" else 0


def _shape(job: Job) -> str:
    return job.config.model_dump_json()


def _record_crash(job: Job, exit_code: int) -> None:
    folder = job.folder()
    with folder.claim():
        if folder.outcome().status == "pending":
            folder.end(Outcome("failed", f"The run's process {processes.ending(exit_code)}."))
