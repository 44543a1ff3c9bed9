"""Prints results to standard output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console

from ablate.records import files
from ablate.terminal import printable
from ablate.text_tables import UNWRAPPED, rich_table


def say(text: str = "") -> None:
    print(printable(text))


def say_json(content: Mapping[str, Any]) -> None:
    print(files.encode(content, indent=2), end="")


def say_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. A column that is empty in every row is left out."""
    console = Console()
    (console if console.is_terminal else Console(width=UNWRAPPED)).print(rich_table(headings, rows))
