"""Prints results to standard output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ablate.records import files
from ablate.terminal import printable


def say(text: str = "") -> None:
    print(printable(text))


def say_json(content: Mapping[str, Any]) -> None:
    print(files.encode(content, indent=2), end="")


def say_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. A column that is empty in every row is left out."""
    rows = list(rows)
    columns = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    table = Table(box=None, pad_edge=False)
    for index in columns:
        table.add_column(Text(printable(headings[index])), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(row[index])) for index in columns))  # Text stops rich parsing [markup].
    console = Console()
    (console if console.is_terminal else Console(width=10_000)).print(table)
