"""Looks after the process of one reward: starts it, limits its time, and replaces it when it dies."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from multiprocessing.connection import Connection

from ablate import processes
from ablate.config.rewards import ModelReward, Reward, TaskReward
from ablate.errors import InputError
from ablate.rewards.marks import Attempt, Mark, timeout
from ablate.rewards.worker import is_built_in
from ablate.tasks import arithmetic, puzzle

CHECKS = {"puzzle": puzzle.is_solved, "arithmetic": arithmetic.is_solved}
SECONDS_TO_LOAD = 600
Groups = Sequence[Sequence[Attempt]]


class RewardProcess:
    def __init__(self, reward: Reward, threads: int = 1) -> None:
        self._reward = reward
        self._threads = threads
        self._process: subprocess.Popen[bytes] | None = None
        self._at_once: int | None = 1

    def marks(self, groups: Groups) -> Iterator[Mark]:
        """One for each attempt, in order. They come as they are made, so the caller can give up early."""
        for _, alike in groupby(groups, key=lambda group: group[0].problem.task):
            yield from self._marks(list(alike))

    def _marks(self, groups: Groups) -> Iterator[Mark]:
        attempts = [attempt for group in groups for attempt in group]
        if isinstance(self._reward, TaskReward) and (task := attempts[0].problem.task):
            yield from (Mark(float(CHECKS[task](each.problem, each.response))) for each in attempts)
            return
        self.start()
        if self._at_once:
            for start in range(0, len(attempts), self._at_once):
                yield from self._ask(attempts[start : start + self._at_once])
            return
        marks = self._ask(attempts)
        if len(groups) > 1 and all(mark.fault for mark in marks):
            # One response may have spoilt the call. A group stays whole, since a function may compare within it.
            yield from (mark for group in groups for mark in self._ask(list(group)))
        else:
            yield from marks

    def start(self) -> None:
        """Raises an `InputError` if the reward cannot be loaded."""
        if self._process and self._process.poll() is None:
            return
        self.close()
        process = self._process = processes.start_module("ablate.rewards.worker")
        assert process.stdin
        assert process.stdout
        self._orders = Connection(os.dup(process.stdin.fileno()), readable=False)
        self._replies = Connection(os.dup(process.stdout.fileno()), writable=False)
        try:
            self._orders.send((self._reward, self._threads))
            is_ready = self._replies.poll(None if isinstance(self._reward, ModelReward) else SECONDS_TO_LOAD)
            reply = self._replies.recv() if is_ready else f"it was still loading after {SECONDS_TO_LOAD} s."
        except (EOFError, OSError):
            reply = f"its process {processes.ending(self.close(patience=10))} while it was loading."
        if isinstance(reply, str):
            self.close()
            raise InputError(f"the reward {self._reward.label} cannot run: {reply}")
        self._at_once = reply

    def close(self, patience: float = 0) -> int:
        """Ends the process, and any that it started. Returns its exit code."""
        if not (process := self._process):
            return 0
        self._process = None
        self._orders.close()
        self._replies.close()
        exit_code = processes.stop(process, patience)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        return exit_code

    def _ask(self, attempts: list[Attempt]) -> list[Mark]:
        self.start()
        seconds = self._reward.seconds
        # Async calls time themselves, and need a moment to say so.
        patience = None if is_built_in(self._reward) else seconds + 5 * ((self._at_once or 0) > 1)
        try:
            self._orders.send(attempts)
            if self._replies.poll(patience):
                marks: list[Mark] = self._replies.recv()
                return marks
            self.close()
        except (EOFError, OSError):
            if (exit_code := self.close(patience=10)) != -signal.SIGPROF:
                return [Mark(None, fault="error", message=f"its process {processes.ending(exit_code)}")] * len(attempts)
        return [timeout(seconds)] * len(attempts)
