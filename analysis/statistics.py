"""Tests on one score for each training seed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

ALPHA = 0.05
Term = tuple[float, Sequence[float]]
"""A weight, and the scores whose mean it multiplies."""


@dataclass(frozen=True)
class Estimate:
    """A weighted sum of means, and its t distribution."""

    effect: float
    error: float
    freedom: float

    @property
    def interval(self) -> tuple[float, float]:
        half = float(special.stdtrit(self.freedom, 1 - ALPHA / 2)) * self.error
        return self.effect - half, self.effect + half

    @property
    def p(self) -> float:
        """Two-sided, against no effect."""
        return float(2 * special.stdtr(self.freedom, -abs(self.effect) / self.error))

    def p_equivalent(self, margin: float) -> float:
        """The larger of the two one-sided tests, against an effect at or beyond the margin."""
        return float(special.stdtr(self.freedom, (abs(self.effect) - margin) / self.error))


def welch(terms: Sequence[Term]) -> Estimate | None:
    """With Satterthwaite's degrees of freedom. None where a term has fewer than two seeds, or none varies."""
    if min(len(scores) for _, scores in terms) < 2 or not any(_varies(scores) for _, scores in terms):
        return None
    parts = [(weight**2 * float(np.var(scores, ddof=1)) / len(scores), len(scores) - 1) for weight, scores in terms]
    variance = sum(part for part, _ in parts)
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    return Estimate(weighted_means(terms), math.sqrt(variance), freedom)


def paired(terms: Sequence[Term]) -> Estimate | None:
    """Every term's scores are in the same order of seeds."""
    by_seed = np.dot([weight for weight, _ in terms], [scores for _, scores in terms])
    if len(by_seed) < 2 or np.ptp(by_seed) <= _rounding([score for _, scores in terms for score in scores]):
        return None
    return Estimate(float(by_seed.mean()), float(by_seed.std(ddof=1)) / math.sqrt(len(by_seed)), len(by_seed) - 1)


def weighted_means(terms: Sequence[Term]) -> float:
    parts = [weight * math.fsum(scores) / len(scores) for weight, scores in terms]
    return total if abs(total := math.fsum(parts)) > _rounding(parts) else 0.0


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's step-down correction, over the tests that could be made."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    floor = 0.0
    for rank, (p, index) in enumerate(ranked):
        adjusted[index] = floor = max(floor, min(1.0, p * (len(ranked) - rank)))
    return adjusted


def corrected(
    estimates: Sequence[Estimate | None], margins: Iterable[float | None]
) -> list[tuple[float | None, float | None]]:
    """The p of each one's difference from 0, and of its lying inside its margin. Each kind gets Holm's correction."""
    differs = holm([each.p if each else None for each in estimates])
    bounded = zip(estimates, margins, strict=False)
    inside = holm([each.p_equivalent(margin) if each and margin else None for each, margin in bounded])
    return list(zip(differs, inside, strict=True))


def _varies(scores: Sequence[float]) -> bool:
    return max(scores) - min(scores) > _rounding(scores)


def _rounding(scores: Sequence[float]) -> float:
    """A spread this small comes from summing in another order. Testing against it would make anything significant."""
    return 1e-12 * max(map(abs, scores))
