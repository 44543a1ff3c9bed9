"""Manages a separate process that copies run folders to MLflow, so that training never waits for MLflow."""

import json
import os
import select
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ablate import processes
from ablate.errors import InputError, Origin
from ablate.terminal import tell

DATABASE = "mlflow.db"
ARTIFACTS = "mlartifacts"
SILENCE_SECONDS = 120


def users_tracking_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def follow_move(out: Path) -> None:
    """MLflow stores the absolute paths of artifacts. Point them into `out`, wherever that is now."""
    place = (out.resolve() / ARTIFACTS).as_uri()
    with closing(sqlite3.connect(out / DATABASE, timeout=60)) as database, database:
        for (old,) in database.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall():
            if old != place and old.endswith(f"/{ARTIFACTS}"):
                database.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE artifact_location = ?", (place, old)
                )
                database.execute("UPDATE runs SET artifact_uri = replace(artifact_uri, ?, ?)", (f"{old}/", f"{place}/"))


def mlflow_enabled() -> bool:
    if (choice := os.environ.get("ABLATE_MLFLOW") or "on") not in ("on", "off"):
        raise InputError(f"should be on or off, but is {choice!r}.", Origin("ABLATE_MLFLOW"))
    return choice == "on"


class Mirror:
    def __init__(self, out: Path, sweep: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (It lives until `close`.)
        self._process = processes.start_module("ablate.tracking.mlflow", str(out.resolve()), sweep, stderr=self._log)

    def finish(self) -> str | None:
        """Copy the remaining runs and the report. Return an error message if that failed."""
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"finish\n")
        while select.select([self._process.stdout], [], [], SILENCE_SECONDS)[0]:
            if not (line := self._process.stdout.readline()):
                self._log.seek(0)
                return self._log.read().decode(errors="replace").strip().rpartition("\n")[2] or "its process died"
            if line.strip():  # Blank lines are only heartbeats.
                error_message: str | None = json.loads(line)
                return error_message
        return f"it did not respond for {SILENCE_SECONDS} s"

    def close(self) -> None:
        """Stop the process. After an interruption, it gets a few seconds to mark the unfinished runs."""
        processes.stop(self._process, timeout=3)
        self._log.close()


@contextmanager
def mirrored(out: Path, sweep: str) -> Iterator[None]:
    """Copy the sweep's runs to MLflow while the block runs, and copy its report after the block exits."""
    if not mlflow_enabled():
        yield
        return
    with closing(Mirror(out, sweep)) as mirror:
        yield
        if error_message := mirror.finish():
            tell(
                f"MLflow is out of date ({error_message}). The run folders hold all the results, and the next `ablate "
                "run` will copy what is missing."
            )
