"""Chooses among a source's rows: by their values, and by their difficulty."""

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
    # Ranges come last, so that a row that is left out anyway need not hold a number.
    for name, wanted in sorted(where.items(), key=lambda each: isinstance(each[1], RowRange)):
        if isinstance(wanted, RowRange):
            low, high = -math.inf if wanted.min is None else wanted.min, math.inf if wanted.max is None else wanted.max
            rows = [row for row, value in zip(rows, numbers(table, name, rows), strict=True) if low <= value <= high]
        else:
            allowed = set(map(_comparable, [wanted] if isinstance(wanted, str) else wanted))
            values = list(table.values(named(table, name)))
            rows = [row for row in rows if _comparable(values[row]) in allowed]
    return map(set(rows).__contains__, range(len(table)))


def numbers(table: Table, name: str, rows: Iterable[int]) -> list[float]:
    """A column may write them as text, and as MATH does: `Level 3`."""
    values, found = list(table.values(named(table, name))), []
    for row in rows:
        if not isinstance(number := _comparable(values[row]), float):
            raise InputError(f"column {name!r} must hold a number, but holds {values[row]!r:.60}.", table.place(row))
        found.append(number)
    return found


def tier(problems: Problems, difficulty: NDArray[np.float64] | None, source: Source) -> Problems:
    """The choice rests on the questions alone, so every arm and seed gets the same one, whatever the rows' order."""
    draws = ((problems.keys * 2_654_435_761 >> 11) % 2**40 + 0.5) / 2**40  # Apart from the choice of what is held out.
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
        most = share * source.count if source.count else share / (1 - share) * (~yes_no).sum()
        order = order[~yes_no | (yes_no.cumsum() <= most + 1e-9)]
    if source.count and len(order) < source.count:
        raise InputError(f"`count` is {source.count}, but there are only {len(order)} problems to choose from.")
    return problems.take(np.sort(order[: source.count]))


def _comparable(value: Any) -> float | str:
    text = clean(value).casefold()
    number = NUMBER.fullmatch(text)
    return float(number[1].replace(",", ".")) if number and math.isfinite(float(number[1].replace(",", "."))) else text
