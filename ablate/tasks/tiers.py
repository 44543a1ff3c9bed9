"""Selects rows from a source, by their values (`where`) and by their difficulty (`pick`)."""

import math
import re
from collections.abc import Iterable
from functools import cache, partial
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ablate.config.sources import RowRange, Source
from ablate.errors import InputError, Origin
from ablate.tables.numbers import decimal_mark, parse_number
from ablate.tables.table import Table, clean
from ablate.tasks.columns import SET_DECIMAL, named
from ablate.tasks.problems import Problems

MAY_BE_THOUSANDS = re.compile(r"\d[.,]\d{3}(?!\d)")
LEVEL = re.compile(r"^level (?=[-+.\d])")


def wanted_rows(table: Table, source: Source) -> Iterable[bool]:
    if not source.where:
        return repeat(True)
    rows = list(range(len(table)))
    # Ranges come last, so that rows excluded by another filter need not hold a number.
    for name, wanted in sorted(source.where.items(), key=lambda condition: isinstance(condition[1], RowRange)):
        if isinstance(wanted, RowRange):
            low, high = -math.inf if wanted.min is None else wanted.min, math.inf if wanted.max is None else wanted.max
            values = numbers(table, name, rows, source.decimal)
            rows = [row for row, value in zip(rows, values, strict=True) if low <= value <= high]
        else:
            is_allowed = _matches(table, name, [wanted] if isinstance(wanted, str) else wanted, source.decimal)
            rows = [row for row in rows if is_allowed[row]]
    return map(set(rows).__contains__, range(len(table)))


def numbers(table: Table, name: str, rows: Iterable[int], decimal: str | None) -> list[float]:
    """The column's numbers in these rows. They may be written as text, including MATH's `Level 3`."""
    values, parsed = list(table.values(named(table, name))), []
    comparable = list(map(_comparable, values))
    parse = cache(partial(parse_number, mark=decimal or decimal_mark(comparable, table.place, name, SET_DECIMAL)))
    for row in rows:
        if (number := parse(comparable[row])) is None:
            raise InputError(f"column {name!r} must hold a number, but holds {values[row]!r:.60}.", table.place(row))
        parsed.append(number)
    return parsed


def _matches(table: Table, name: str, wanted: list[str], decimal: str | None) -> list[bool]:
    """Whether each row has one of the wanted values, as text or as a number."""
    values, allowed = list(map(_comparable, table.values(named(table, name)))), set(map(_comparable, wanted))
    if any(parse_number(value, mark) is not None for value in allowed for mark in ".,"):
        with_commas = [value for value in allowed if "," in str(value)]  # The sweep's own numbers use a point.
        mark, written = decimal, [*values, *with_commas]
        if not mark and any(isinstance(value, str) and MAY_BE_THOUSANDS.search(value) for value in set(written)):
            mark = decimal_mark(
                written, lambda row: table.place(row) if row < len(table) else Origin("where"), name, SET_DECIMAL
            )

        def number(value: float | str) -> float | None:
            return parse_number(value, mark or ("," if "," in str(value) else "."))

        targets = {number(value) if value in with_commas else parse_number(value, ".") for value in allowed} - {None}
        allowed = {value for value in set(values) if value in allowed or number(value) in targets}
    return [value in allowed for value in values]


def tier(problems: Problems, difficulty: NDArray[np.float64] | None, source: Source) -> Problems:
    """The selection depends only on the questions, so it is the same for every arm, seed and row order."""
    # The keys are hashed again, so that this selection is independent of the held-out sample.
    draws = ((problems.keys * 2_654_435_761 >> 11) % 2**40 + 0.5) / 2**40
    if difficulty is None:
        order = draws.argsort()
    elif source.pick == "proportional":
        # Efraimidis and Spirakis (2006): the first n are a weighted sample without replacement.
        usable = np.flatnonzero(difficulty > 0)
        order = usable[(-np.log(draws[usable]) / difficulty[usable]).argsort()]
    else:
        order = np.lexsort((draws, difficulty if source.pick == "easiest" else -difficulty))
    if (share := source.max_yes_no) is not None and share < 1:
        yes_no = problems.facts["yes_no"][order] > 0
        max_yes_no = share * source.count if source.count else share / (1 - share) * (~yes_no).sum()
        order = order[~yes_no | (yes_no.cumsum() <= max_yes_no + 1e-9)]
    if source.count and len(order) < source.count:
        raise InputError(f"`count` is {source.count}, but there are only {len(order)} problems to choose from.")
    return problems.take(np.sort(order[: source.count]))


def _comparable(value: Any) -> float | str:
    """A typed number stays a number, so that its text does not count as evidence of the decimal separator."""
    number = None if isinstance(value, str) else parse_number(value, ".")
    return number if number is not None else LEVEL.sub("", clean(value).casefold())
