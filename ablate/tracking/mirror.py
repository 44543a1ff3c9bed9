"""The handle on the process that copies run folders to MLflow, so that training never waits for MLflow."""

import json
import os
import select
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ablate import processes
from ablate.errors import InputError, Origin
from ablate.terminal import tell

DATABASE = "mlflow.db"
SILENCE_SECONDS = 120


def users_tracking_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def is_wanted() -> bool:
    if (choice := os.environ.get("ABLATE_MLFLOW") or "on") not in ("on", "off"):
        raise InputError(f"should be on or off, but is {choice!r}.", Origin("ABLATE_MLFLOW"))
    return choice == "on"


class Mirror:
    def __init__(self, out: Path, sweep: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (It lives until `close`.)
        self._process = processes.start_module("ablate.tracking.mlflow", str(out.resolve()), sweep, stderr=self._log)

    def finish(self) -> str | None:
        """Copy what is left, and the report. Returns what went wrong, if anything did."""
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"finish\n")
        while select.select([self._process.stdout], [], [], SILENCE_SECONDS)[0]:
            if not (line := self._process.stdout.readline()):
                self._log.seek(0)
                return self._log.read().decode(errors="replace").strip().rpartition("\n")[2] or "its process died"
            if line.strip():  # Blank lines only show that it is at work.
                problem: str | None = json.loads(line)
                return problem
        return f"it gave no answer for {SILENCE_SECONDS} s"

    def close(self) -> None:
        """After an interruption, the process gets a moment to mark the unfinished runs."""
        processes.stop(self._process, patience=3)
        self._log.close()


@contextmanager
def mirrored(out: Path, sweep: str) -> Iterator[None]:
    """Copy the sweep's runs to MLflow while the block runs, and its report once the block is over."""
    if not is_wanted():
        yield
        return
    with closing(Mirror(out, sweep)) as mirror:
        yield
        if problem := mirror.finish():
            tell(
                f"MLflow is behind ({problem}). The run folders hold everything, and the next `ablate run` catches up."
            )
