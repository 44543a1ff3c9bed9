"""Copies a sweep's metrics to TensorBoard event files."""

import re
import time
from functools import partial
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ablate.tracking.copier import serve
from ablate.tracking.streams import StreamTracker
from ablate.tracking.tracker import Row, Run

EVENTS = "events.out.tfevents"
MAX_NAME_BYTES = 200


class EventFile:
    def __init__(self, folder: Path) -> None:
        for earlier_copy in folder.glob(f"{EVENTS}.*"):
            earlier_copy.unlink()
        self._writer = RecordWriter((folder / f"{EVENTS}.{time.time():.6f}.ablate").open("wb"))
        self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            values = [Summary.Value(tag=name, simple_value=value) for name, value in row["metrics"].items()]
            event = Event(wall_time=row["time"], step=row["step"], summary=Summary(value=values))
            self._writer.write(event.SerializeToString())
        self._writer.flush()

    def close(self, status: str, reason: str) -> None:
        self._writer.close()


class TensorBoardTracker(StreamTracker):
    name = "tensorboard"

    def folder_of(self, run: Run) -> Path:
        """TensorBoard shows the folder's name as the run's."""
        label = re.sub(r"[^\w ,.=+-]|^\.", "_", run.label).encode()[:MAX_NAME_BYTES].decode(errors="ignore")
        # If labels differ only in what was replaced or cut off, the end of the key tells them apart.
        suffix = "" if label == run.label else f"-{run.key[-4:]}"
        return self.out / self.sweep / self.name / f"{label} ({run.id[:8]}{suffix})"

    def open_stream(self, run: Run) -> EventFile:
        return EventFile(self.folder_of(run))


main = partial(serve, TensorBoardTracker)
