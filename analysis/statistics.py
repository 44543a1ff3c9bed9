"""Statistical tests whose data are one score per training seed."""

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
    """A weighted sum of means (`effect`), with its standard error and degrees of freedom."""

    effect: float
    error: float
    freedom: float

    @property
    def interval(self) -> tuple[float, float]:
        half_width = float(special.stdtrit(self.freedom, 1 - ALPHA / 2)) * self.error
        return self.effect - half_width, self.effect + half_width

    @property
    def p(self) -> float:
        """The two-sided p-value for the null hypothesis of no effect."""
        return float(2 * special.stdtr(self.freedom, -abs(self.effect) / self.error))

    def p_equivalent(self, margin: float) -> float:
        """The larger p-value of two one-sided tests (TOST). The null hypothesis is an effect at or past the margin."""
        return float(special.stdtr(self.freedom, (abs(self.effect) - margin) / self.error))


def welch(terms: Sequence[Term]) -> Estimate | None:
    """Welch's t estimate. Returns None if a term has fewer than two seeds, or if no term's scores vary."""
    if min(len(scores) for _, scores in terms) < 2 or not any(_varies(scores) for _, scores in terms):
        return None
    parts = [(weight**2 * float(np.var(scores, ddof=1)) / len(scores), len(scores) - 1) for weight, scores in terms]
    variance = sum(part for part, _ in parts)
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    return Estimate(weighted_means(terms), math.sqrt(variance), freedom)


def paired(terms: Sequence[Term]) -> Estimate | None:
    """The paired t estimate. Every term must list its scores in the same seed order."""
    by_seed = np.dot([weight for weight, _ in terms], [scores for _, scores in terms])
    if len(by_seed) < 2 or np.ptp(by_seed) <= _rounding_tolerance([score for _, scores in terms for score in scores]):
        return None
    return Estimate(float(by_seed.mean()), float(by_seed.std(ddof=1)) / math.sqrt(len(by_seed)), len(by_seed) - 1)


def weighted_means(terms: Sequence[Term]) -> float:
    parts = [weight * math.fsum(scores) / len(scores) for weight, scores in terms]
    return total if abs(total := math.fsum(parts)) > _rounding_tolerance(parts) else 0.0


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Apply Holm's step-down correction. None stands for a test that was not possible, and is not counted."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    floor = 0.0
    for rank, (p, index) in enumerate(ranked):
        adjusted[index] = floor = max(floor, min(1.0, p * (len(ranked) - rank)))
    return adjusted


def corrected(
    estimates: Sequence[Estimate | None], margins: Iterable[float | None]
) -> list[tuple[float | None, float | None]]:
    """Each estimate's p-values for a difference and for equivalence. Holm's correction is applied to each kind."""
    p_difference = holm([estimate.p if estimate else None for estimate in estimates])
    with_margins = zip(estimates, margins, strict=False)
    p_equivalence = holm(
        [estimate.p_equivalent(margin) if estimate and margin else None for estimate, margin in with_margins]
    )
    return list(zip(p_difference, p_equivalence, strict=True))


def _varies(scores: Sequence[float]) -> bool:
    return max(scores) - min(scores) > _rounding_tolerance(scores)


def _rounding_tolerance(scores: Sequence[float]) -> float:
    """The spread that rounding errors alone can cause. A test against so small a spread would always be significant."""
    return 1e-12 * max(map(abs, scores))
