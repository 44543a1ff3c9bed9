"""Starts one process for each tracker that is switched on, so that training never waits for a tracker."""

import importlib.util
import json
import os
import queue
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ablate import processes
from ablate.errors import InputError, Origin
from ablate.terminal import tell

TRACKERS = {"mlflow": "MLflow", "tensorboard": "TensorBoard", "wandb": "W&B"}
"""Each key names the tracker's package, its module here and, in capitals after `ABLATE_`, its switch."""
ON_BY_DEFAULT = "mlflow"
SILENCE_SECONDS = 120


def enabled_trackers() -> list[str]:
    """Raises an `InputError` if a switch is invalid."""
    enabled = []
    for tracker in TRACKERS:
        switch = f"ABLATE_{tracker.upper()}"
        choice = os.environ.get(switch) or ("on" if tracker == ON_BY_DEFAULT else "off")
        if choice not in ("on", "off"):
            raise InputError(f"should be on or off, but is {choice!r}.", Origin(switch))
        enabled += [tracker] if choice == "on" else []
    return enabled


class Mirror:
    """The parent's end of `ablate.tracking.copier`."""

    def __init__(self, tracker: str, out: Path, sweep: str) -> None:
        self.title = TRACKERS[tracker]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (It lives until `close`.)
        self._process = processes.start_module(
            f"ablate.tracking.{tracker}", str(out.resolve()), sweep, stderr=self._log
        )
        self._replies: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._read_replies, daemon=True).start()

    def request_finish(self) -> None:
        """Ask for the remaining runs and the report to be copied."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"finish\n")

    def wait(self) -> str | None:
        """Wait for the final pass. Return an error message if it failed."""
        try:
            while (reply := self._replies.get(timeout=SILENCE_SECONDS)) is not None:
                if reply.get("done"):
                    return reply.get("error")
        except queue.Empty:
            return f"it did not respond for {SILENCE_SECONDS} s"
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2] or "its process died"

    def close(self) -> None:
        """Stop the process. After an interruption, it gets a few seconds to mark the unfinished runs."""
        processes.stop(self._process, timeout=3)
        self._log.close()

    def _read_replies(self) -> None:
        """Report the first failure at once, so that nobody learns of a wrong address or login days later."""
        assert self._process.stdout
        has_warned = False
        with suppress(ValueError, OSError):  # `close` may close the pipe under this loop.
            for reply in map(json.loads, self._process.stdout):
                if reply.get("done") or not reply.get("error"):
                    self._replies.put(reply)
                elif not has_warned:
                    has_warned = True
                    tell(f"Copying to {self.title} failed ({reply['error']}). Training goes on, and so do the retries.")
        self._replies.put(None)


@contextmanager
def mirrored(out: Path, sweep: str) -> Iterator[None]:
    """Copy the sweep's runs to the trackers while the block runs, and copy its report after the block exits."""
    with ExitStack() as stack:
        mirrors = []
        for tracker in enabled_trackers():
            # A plain folder called `wandb` in the working directory is found too, but has no origin.
            if (package := importlib.util.find_spec(tracker)) and package.origin:
                mirrors.append(stack.enter_context(closing(Mirror(tracker, out, sweep))))
            else:
                tell(
                    f"Nothing is copied to {TRACKERS[tracker]}, because it is not installed. After `pip install "
                    f"{tracker}`, the same command copies the stored runs."
                )
        yield
        for mirror in mirrors:
            mirror.request_finish()
        for mirror in mirrors:
            if error_message := mirror.wait():
                tell(
                    f"{mirror.title} is out of date ({error_message}). The run folders hold all the results, and the "
                    "next `ablate run` will copy what is missing."
                )
