"""The scalars in TensorBoard's event files."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ablate.errors import InputError, Origin
from ablate.trainer_logs.log import History, Keep, Log
from ablate.trainer_logs.streams import BLOCK

KIND = "TensorBoard's event files"
HEADER, CHECKSUM_SIZE = struct.Struct("<QI"), 4
WALL_TIME_SIZE, FLOAT = 9, struct.Struct("<f")
SIMPLE_VALUE = b"\x15"  # How protobuf marks that field.


def is_event_file(path: Path) -> bool:
    return "tfevents" in path.name and not path.name.endswith((".profile-empty", ".sagemaker-uploaded"))


def read_events(paths: Sequence[Path], name: Path, keep: Keep | None) -> Log:
    """`paths` are one writer's files, oldest first. It opens a new one whenever training is resumed."""
    history = History(keep)
    for path in paths:
        step, row = 0, dict[str, float]()
        for next_step, tag, value in _scalars(path, history.keep):
            if next_step != step or tag in row:
                if row:
                    history.add(step, list(row), row.values())
                step, row = next_step, {}
                history.last_step = max(history.last_step, step - 1)
            if tag:
                row[tag] = value
        if step or row:
            history.add(step, list(row), row.values())
    return history.log(name, KIND)


def _scalars(path: Path, keep: Keep) -> Iterator[tuple[int, str, float]]:
    """Step, tag and value. An empty tag only shows that the step was reached.

    Nearly every record is a wall time, the step of the record before, a tag that has been seen already, and a float.
    Such a record is not decoded, which is several times faster.
    """
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError("to read event files, run `pip install tensorboard`.", Origin(str(path))) from None

    tags: dict[bytes, str] = {}
    step, encoded_step, tag_start = 0, b"", WALL_TIME_SIZE
    for number, record in enumerate(_records(path)):
        if record[WALL_TIME_SIZE:tag_start] == encoded_step and (tag := tags.get(record[tag_start:-4])) is not None:
            if tag:
                yield step, tag, FLOAT.unpack(record[-4:])[0]
            continue
        try:
            event = Event.FromString(record)
        except DecodeError:
            raise InputError(f"record {number} of this event file is damaged.", Origin(str(path))) from None
        if not (values := event.summary.value):
            continue
        step = max(event.step, 0)
        encoded_step = Event(step=step).SerializeToString()
        tag_start = WALL_TIME_SIZE + len(encoded_step)
        yield step, "", 0
        for value in values:
            if value.HasField("simple_value"):
                if keep(value.tag):
                    yield step, value.tag, value.simple_value
                ending = value.tag.encode() + SIMPLE_VALUE + FLOAT.pack(value.simple_value)
                if len(values) == 1 and record.startswith(encoded_step, WALL_TIME_SIZE) and record.endswith(ending):
                    tags[record[tag_start:-4]] = value.tag if keep(value.tag) else ""
            elif keep(value.tag) and value.HasField("tensor") and not _is_array_or_text(value.tensor):
                yield step, value.tag, float(make_ndarray(value.tensor))


def _is_array_or_text(tensor: Any) -> bool:
    return bool(tensor.tensor_shape.dim or tensor.string_val)


def _records(path: Path) -> Iterator[bytes]:
    """Up to the last whole record. TensorBoard's own reader computes checksums in Python, which is far too slow."""
    data, unpack, header_size = b"", HEADER.unpack_from, HEADER.size
    with path.open("rb") as file:
        while block := file.read(max(BLOCK, len(data))):
            data, position = data + block, 0
            limit = len(data) - CHECKSUM_SIZE
            while (start := position + header_size) <= limit and (end := start + unpack(data, position)[0]) <= limit:
                yield data[start:end]
                position = end + CHECKSUM_SIZE
            data = data[position:]
