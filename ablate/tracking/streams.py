"""The bookkeeping for trackers that can only be written to, and cannot say what they hold."""

from abc import abstractmethod
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Protocol

from ablate.records import files
from ablate.tracking.tracker import BusyError, Copied, Row, Run, Tracker

RECEIPT = "copied.json"


class Stream(Protocol):
    """One run's copy, while it is open."""

    def write(self, rows: list[Row]) -> None: ...

    def close(self, status: str, reason: str) -> None: ...


@dataclass
class OpenCopy:
    key: str
    stream: Stream
    lock: ExitStack
    copied: Copied


class StreamTracker(Tracker):
    """A copy counts only once it is closed and has a receipt. Any other copy is made again from its first row."""

    def __init__(self, out: Path, sweep: str) -> None:
        super().__init__(out, sweep)
        self._open: dict[Path, OpenCopy] = {}

    @abstractmethod
    def folder_of(self, run: Run) -> Path:
        """The folder for the copy's receipt. It is the same for every attempt at the run."""

    @abstractmethod
    def open_stream(self, run: Run) -> Stream: ...

    def copied(self, run: Run) -> Copied | None:
        if copy := self._open.get(self.folder_of(run)):
            return copy.copied if copy.key == run.key else None
        try:
            receipt = files.read_json(self.folder_of(run) / RECEIPT)
        except files.DamagedError:
            return None
        if not receipt or receipt["key"] != run.key:
            return None
        copied = Copied(**receipt["copied"])
        if run.status == "running" and len(run.rows) <= copied.rows:  # It is being resumed, and has nothing new yet.
            return replace(copied, status="running")
        return copied if copied.status == run.status else None

    def start(self, run: Run) -> None:
        self._abandon(folder := self.folder_of(run), "replaced")
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as lock:
            try:
                lock.enter_context(files.locked(folder / ".lock", wait=False))
            except BlockingIOError:
                raise BusyError from None
            (folder / RECEIPT).unlink(missing_ok=True)
            self._open[folder] = OpenCopy(run.key, self.open_stream(run), lock.pop_all(), Copied())

    def add_rows(self, run: Run, rows: list[Row], copied: Copied) -> None:
        copy = self._open[self.folder_of(run)]
        try:
            copy.stream.write(rows)
        except Exception:
            self._abandon(self.folder_of(run), "replaced")  # There is no telling how much of the batch arrived.
            raise
        copy.copied = copied

    def set_status(self, run: Run) -> None:
        copy = self._open.pop(folder := self.folder_of(run))
        with copy.lock:
            copy.stream.close(run.status, run.reason)
            files.write_json(
                folder / RECEIPT, {"key": run.key, "copied": asdict(replace(copy.copied, status=run.status))}
            )

    def close(self) -> None:
        for folder in list(self._open):
            self._abandon(folder, "pending")

    def _abandon(self, folder: Path, status: str) -> None:
        if copy := self._open.pop(folder, None):
            with copy.lock:
                copy.stream.close(status, "")
