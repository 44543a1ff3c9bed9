"""Tells a run that is stuck from one that is only slow."""

import os
import socket
import time
from contextlib import suppress
from datetime import timedelta

import psutil

from ablate.records.run_folder import RunFolder

MIN_QUIET_SECONDS = 30
SLOWEST_STEP_FACTOR = 10
PROCESS_FILE = ".process"


def register(folder: RunFolder) -> None:
    """Say that this process and its children execute the run."""
    (folder.path / PROCESS_FILE).write_text(f"{socket.gethostname()} {os.getpid()}")


def stall_of(folder: RunFolder) -> str | None:
    """Why a running run seems to be stuck, or None."""
    with suppress(OSError, ValueError, psutil.Error):
        host, pid = (folder.path / PROCESS_FILE).read_text().split()
        if host == socket.gethostname():
            for process in (parent := psutil.Process(int(pid)), *parent.children(recursive=True)):
                if process.status() == psutil.STATUS_STOPPED:
                    return f"its process {process.pid} is stopped"
    try:
        quiet = time.time() - (folder.path / "metrics.jsonl").stat().st_mtime
    except OSError:
        return None
    # Another trainer may write its log only now and then.
    if quiet < MIN_QUIET_SECONDS or folder.output.exists() or not (rows := folder.rows("metrics")):
        return None
    # Before the first step has ended, there is only the first evaluation to go by, so wait longer.
    slowest = max(sum(row["metrics"].get(name, 0) for name in ("time/step", "time/eval")) for row in rows)
    _, arms = (folder.read("config") or {}).get("hashed", {}).get("screen", (None, []))  # A screen tries each in turn.
    patience = SLOWEST_STEP_FACTOR * (1 if len(rows) > 1 else SLOWEST_STEP_FACTOR) * (1 + len(arms))
    if not slowest or quiet < patience * slowest:
        return None
    return f"no step has ended for {timedelta(seconds=round(quiet))}, and the slowest so far took {slowest:.2g} s"
