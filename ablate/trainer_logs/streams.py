"""Opens a log that may be too large to hold in memory, and may still be growing."""

from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

BLOCK = 2**20


def open_log(path: Path) -> TextIO:
    """Processes that share an output cut each other's characters in two, so invalid bytes are not an error."""
    return path.open(encoding="utf-8-sig", errors="replace")


def blocks(path: Path) -> Iterator[str]:
    """The text in pieces of whole lines. The carriage return of a progress bar ends a line too."""
    with path.open("rb") as file:  # Five times as fast as text mode.
        while block := file.read(BLOCK):
            yield (block + file.readline()).decode(errors="replace").replace("\r", "\n")
