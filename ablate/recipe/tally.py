"""Accumulate metric means that do not depend on how a batch is split."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class Tally:
    """Collects sums and counts by metric name, and divides at the end."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self.occurrences: dict[str, Counter[int]] = defaultdict(Counter)

    @classmethod
    def merged(cls, tallies: list[Tally]) -> Tally:
        total = cls()
        for tally in tallies:
            for name, count in tally._counts.items():
                total._sums[name] += tally._sums[name]
                total._counts[name] += count
            for name, ids in tally.occurrences.items():
                total.occurrences[name] += ids
        return total

    def add(self, name: str, values: Tensor, where: Tensor | None = None) -> None:
        selected = values.detach() if where is None else values.detach()[where]
        self._sums[name] += selected.double().sum().item()
        self._counts[name] += selected.numel()

    def note(self, name: str, value: float) -> None:
        self._sums[name] += value
        self._counts[name] += 1

    def count(self, name: str, ids: Iterable[int]) -> None:
        self.occurrences[name].update(ids)

    def means(self) -> dict[str, float]:
        """A metric that saw no values has no mean, and is left out."""
        return {name: self._sums[name] / count for name, count in self._counts.items() if count}
