"""Lays out tables as text. A column that is empty in every row is left out."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ablate.terminal import printable

UNWRAPPED = 10_000


def filled_columns(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> tuple[list[str], list[list[str]]]:
    rows = list(rows)
    columns = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    return [headings[index] for index in columns], [[row[index] for index in columns] for row in rows]


def rich_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    headings, rows = filled_columns(headings, rows)
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))  # Text stops rich parsing [markup].
    return table


def plain_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    Console(file=text, width=UNWRAPPED, color_system=None, force_jupyter=False).print(rich_table(headings, rows))
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))
