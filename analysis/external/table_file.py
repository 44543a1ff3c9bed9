"""Reads a table of results."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from ablate.errors import InputError, Origin
from ablate.tables import read_table
from ablate.tables.numbers import decimal_mark, normalised, parse_number
from ablate.tables.table import clean
from ablate.tables.text import Row, TextTable


def read_rows(path: Path, expected: Sequence[str]) -> list[Row]:
    """The non-empty rows, with their values as written in the file."""
    table = read_table(path, expected)
    if not isinstance(table, TextTable):
        columns = zip(*(table.values((name,)) for name in table.names), strict=True)
        rows = [Row(table.place(n), dict(zip(table.names, cells, strict=True))) for n, cells in enumerate(columns)]
        table = TextTable(rows, None)
    if not table.rows:
        raise InputError("this file has no rows of results.", Origin(str(path)))
    return table.rows


def number_reader(rows: list[Row], column: str, decimal: str | None, *, whole: bool = False) -> Callable[[Row], float]:
    """A parser for the column's numbers. `decimal` is required if the separator is ambiguous, unless `whole` is set."""
    values = [row.values.get(column) for row in rows]
    texts = [(value, row) for value, row in zip(values, rows, strict=True) if isinstance(value, str) and clean(value)]
    if len(rows_by_percent := {normalised(text).endswith("%"): row for text, row in texts}) > 1:
        raise InputError(
            f"{column} mixes percentages and plain numbers. Use one or the other.", rows_by_percent[True].place
        )
    remedy = "Pass --decimal ',' or --decimal '.'."
    mark = decimal or decimal_mark(values, lambda index: rows[index].place, column, remedy, whole=whole)

    def read(row: Row) -> float:
        if (number := parse_number(written := row.values.get(column), mark)) is None:
            raise InputError(f"{column} should be a number, but is {clean(written) or 'empty'!r:.80}.", row.place)
        if whole and (number < 0 or number != math.floor(number)):
            raise InputError(f"{column} should be a whole number, but is {clean(written)!r:.80}.", row.place)
        return number

    return read
