"""Reads a table of results, and parses its numbers in the formats that spreadsheets use."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from ablate.errors import InputError, Origin
from ablate.tables import read_table
from ablate.tables.table import clean
from ablate.tables.text import Row, TextTable

THOUSANDS_GROUPS = r"[-+]?[1-9]\d{{0,2}}(\{0}\d{{3}})+"
PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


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
    texts = {
        _normalised(value): row for row in rows if isinstance(value := row.values.get(column), str) and clean(value)
    }
    if len(rows_by_percent := {text.endswith("%"): row for text, row in texts.items()}) > 1:
        raise InputError(
            f"{column} mixes percentages and plain numbers. Use one or the other.", rows_by_percent[True].place
        )
    mark = decimal or _decimal_mark({text.removesuffix("%"): row for text, row in texts.items()}, column, whole)

    def read(row: Row) -> float:
        value = written = row.values.get(column)
        if isinstance(value, str):
            text, thousands = _normalised(value), "," if mark == "." else "."
            integer, dot, fraction = text.removesuffix("%").partition(mark)
            integer = (
                integer.replace(thousands, "") if re.fullmatch(THOUSANDS_GROUPS.format(thousands), integer) else integer
            )
            digits = f"{integer}{'.' * bool(dot)}{fraction}" if thousands not in integer else ""
            value = float(digits) / (100 if text.endswith("%") else 1) if PLAIN_NUMBER.fullmatch(digits) else None
        if isinstance(value, bool) or not hasattr(value, "__float__") or not abs(number := float(value)) < 1e100:  # type: ignore[arg-type]
            raise InputError(f"{column} should be a number, but is {clean(written) or 'empty'!r:.80}.", row.place)
        if whole and (number < 0 or number != math.floor(number)):
            raise InputError(f"{column} should be a whole number, but is {clean(written)!r:.80}.", row.place)
        return number

    return read


def _normalised(text: str) -> str:
    return re.sub(r"\s|(?<=\d)['\u2019](?=\d)", "", unicodedata.normalize("NFKC", clean(text))).replace("\u2212", "-")


def _decimal_mark(texts: dict[str, Row], column: str, whole: bool) -> str:
    certain: dict[str, Row] = {}
    ambiguous: dict[str, tuple[str, Row]] = {}
    for text, row in texts.items():
        if (marks := re.findall("[.,]", text)) and re.fullmatch(r"[-+\d.,eE]+", text):
            if not re.fullmatch(THOUSANDS_GROUPS.format(marks[-1]), text):
                certain.setdefault(marks[-1], row)
            elif whole or len(marks) > 1:
                certain.setdefault("." if marks[-1] == "," else ",", row)
            else:
                ambiguous.setdefault(marks[-1], (text, row))
    if len(certain) > 1:
        raise InputError(
            f"{column} has a decimal comma here, and a decimal point at {certain['.'].place}.", certain[","].place
        )
    # A point is read as the decimal separator, unless the column has values such as 980 alongside 1.200.
    if not certain and ("," in ambiguous or (ambiguous and any(re.fullmatch(r"-?\d{3}", text) for text in texts))):
        text, row = ambiguous.get(",") or ambiguous["."]
        raise InputError(f"{text!r} has an ambiguous separator. Pass --decimal ',' or --decimal '.'.", row.place)
    return next(iter(certain), ".")
