"""Selects rows from a source, by their values (`where`) and by their difficulty (`pick`)."""

import math
import re
from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ablate.config.sources import RowRange, Source
from ablate.errors import InputError
from ablate.tables.table import Table, clean
from ablate.tasks.columns import named
from ablate.tasks.problems import Problems

NUMBER = re.compile(r"(?:level )?([-+]?(?:\d+[.,]?\d*|\.\d+)(?:e[-+]?\d+)?)", re.ASCII)


def wanted_rows(table: Table, where: Mapping[str, str | list[str] | RowRange]) -> Iterable[bool]:
    if not where:
        return repeat(True)
    rows = list(range(len(table)))
    # Ranges come last, so that rows excluded by another filter need not hold a number.
    for name, wanted in sorted(where.items(), key=lambda condition: isinstance(condition[1], RowRange)):
        if isinstance(wanted, RowRange):
            low, high = -math.inf if wanted.min is None else wanted.min, math.inf if wanted.max is None else wanted.max
            rows = [row for row, value in zip(rows, numbers(table, name, rows), strict=True) if low <= value <= high]
        else:
            allowed = set(map(_comparable, [wanted] if isinstance(wanted, str) else wanted))
            values = list(table.values(named(table, name)))
            rows = [row for row in rows if _comparable(values[row]) in allowed]
    return map(set(rows).__contains__, range(len(table)))


def numbers(table: Table, name: str, rows: Iterable[int]) -> list[float]:
    """The column's numbers in these rows. They may be written as text, including MATH's `Level 3`."""
    values, parsed = list(table.values(named(table, name))), []
    for row in rows:
        if not isinstance(number := _comparable(values[row]), float):
            raise InputError(f"column {name!r} must hold a number, but holds {values[row]!r:.60}.", table.place(row))
        parsed.append(number)
    return parsed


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
    text = clean(value).casefold()
    number = NUMBER.fullmatch(text)
    return float(number[1].replace(",", ".")) if number and math.isfinite(float(number[1].replace(",", "."))) else text
