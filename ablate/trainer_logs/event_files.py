"""The scalars in TensorBoard's event files."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from ablate.errors import InputError, Origin
from ablate.trainer_logs.log import History, Keep, Log

KIND = "TensorBoard's event files"
HEADER, CHECKSUM_SIZE = struct.Struct("<QI"), 4


def is_event_file(path: Path) -> bool:
    return "tfevents" in path.name and not path.name.endswith((".profile-empty", ".sagemaker-uploaded"))


def read_events(paths: Sequence[Path], name: Path, keep: Keep | None) -> Log:
    """`paths` are one writer's files, oldest first. It opens a new one whenever training is resumed."""
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError("to read event files, run `pip install tensorboard`.", Origin(str(name))) from None

    history = History(keep)
    for path in paths:
        step, row = 0, dict[str, float]()
        for number, record in enumerate(_records(path)):
            try:
                event = Event.FromString(record)
            except DecodeError:
                raise InputError(f"record {number} of this event file is damaged.", Origin(str(path))) from None
            for value in event.summary.value:
                if row and (event.step != step or value.tag in row):
                    history.add(step, list(row), row.values())
                    row = {}
                step = max(event.step, 0)
                history.last_step = max(history.last_step, step - 1)
                if not history.keep(value.tag):
                    continue
                if value.HasField("simple_value"):
                    row[value.tag] = value.simple_value
                elif value.HasField("tensor") and not value.tensor.tensor_shape.dim and not value.tensor.string_val:
                    row[value.tag] = float(make_ndarray(value.tensor))
        if step or row:
            history.add(step, list(row), row.values())
    return history.log(name, KIND)


def _records(path: Path) -> Iterator[bytes]:
    """Up to the last whole record. TensorBoard's own reader computes checksums in Python, which is far too slow."""
    remaining = path.stat().st_size
    with path.open("rb") as file:
        while remaining >= HEADER.size:
            length, _ = HEADER.unpack(file.read(HEADER.size))
            if (remaining := remaining - HEADER.size - length - CHECKSUM_SIZE) >= 0:
                yield file.read(length + CHECKSUM_SIZE)[:length]
