"""Reads and writes JSON files that carry a format version. Readers never see a half-written record."""

import codecs
import fcntl
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, cast

from pydantic_core import from_json

from ablate.errors import InputError, Origin

FORMAT_VERSION = 1


class DamagedError(InputError):
    """A record cannot be decoded."""


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    with path.open("a") as file:
        os.fsync(file.fileno())


def publish(partial: Path, folder: Path) -> None:
    """Flush every file in `partial` to disk, and then rename it to `folder`."""
    for path in partial.rglob("*"):
        if path.is_file():
            flush(path)
    partial.rename(folder)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, encode(content, indent=2))


def read_json(path: Path) -> dict[str, Any] | None:
    """The file's content, or None if there is no such file."""
    try:
        return _decode(path.read_bytes(), path)
    except FileNotFoundError:
        return None


def append_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(map(encode, rows)))


def read_lines(path: Path, limit: int | None = None) -> list[dict[str, Any]]:
    """Read the complete lines. A last line without a newline is still being written, or was truncated by a crash."""
    try:
        with path.open("rb") as file:
            lines = [line for line in islice(file, limit) if line.endswith(b"\n")]
    except FileNotFoundError:
        return []
    return [_decode(line, path, number) for number, line in enumerate(lines, 1)]


def read_lines_backwards(path: Path) -> Iterator[dict[str, Any]]:
    """Read the complete lines, starting with the last. The start of a long file is read only if it is needed."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from (_decode(line, path) for line in lines_backwards(file) if line.endswith(b"\n"))


def lines_backwards(file: BinaryIO, end: int | None = None) -> Iterator[bytes]:
    """Yield the lines before byte `end` with their line endings, starting with the last."""
    position, first_line = file.seek(0, os.SEEK_END) if end is None else end, b""
    while position:
        size = min(position, max(2**16, len(first_line)))
        position = file.seek(position - size)
        first_line, *lines = (file.read(size) + first_line).splitlines(keepends=True) or [b""]
        yield from reversed(lines)
    yield from filter(None, [first_line])


def read_written_lines(path: Path) -> list[tuple[int, dict[str, Any]]]:
    """Read (line number, record) pairs from a finished file, which users may have concatenated or saved again."""
    try:
        lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    remedy = "Restore it, or remove the line."  # Never advise deleting this folder: it may contain every run.
    return [(number, _decode(line, path, number, remedy)) for number, line in enumerate(lines, 1) if line.strip()]


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Take the lock at `path`. The operating system releases it even if the process is killed.

    Without `wait`, raise `BlockingIOError` if another process holds it.
    """
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def encode(content: Mapping[str, Any], indent: int | None = None) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=indent, allow_nan=False) + "\n"


def _decode(
    raw: bytes, path: Path, line: int | None = None, remedy: str = "Restore it, or delete its folder and run again."
) -> dict[str, Any]:
    try:
        content = _parse(raw)
        if content["format_version"] <= FORMAT_VERSION:
            return content
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"this record is damaged. {remedy}", Origin(str(path), line)) from None
    problem = f"this record has format version {content['format_version']}. Upgrade ablate to read it."
    raise InputError(problem, Origin(str(path), line))


def _parse(raw: bytes) -> dict[str, Any]:
    """Pydantic's parser is several times faster, but rejects lone surrogates, which text may contain."""
    try:
        return cast(dict[str, Any], from_json(raw, cache_strings="keys"))
    except ValueError:
        return cast(dict[str, Any], json.loads(raw))
