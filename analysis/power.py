"""Power analysis. It assumes normally distributed scores, and Holm's strictest significance level for every test."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from ablate.analysis.statistics import ALPHA, Estimate, Levels

POWER = 0.8
MAX_SEEDS = 1000
QUANTILES = (np.arange(32) + 0.5) / 32


@dataclass(frozen=True)
class PowerModel:
    """The statistical power of one comparison between two arms."""

    spread: float
    """The standard deviation of the score across seeds. If `paired`, that of the differences divided by sqrt(2)."""
    margin: float | None
    tests: int
    paired: bool = False

    def chance(self, effect: float, seeds: ArrayLike) -> NDArray[np.float64]:
        """The probability of a verdict other than `inconclusive`, if `effect` is the true effect."""
        return verdict_chance(effect, *self._error_and_freedom(np.asarray(seeds)), self.margin, holm_levels(self.tests))

    def seeds_to_decide(self, effect: float, min_seeds: int, max_seeds: int = MAX_SEEDS) -> int | None:
        """The fewest seeds with an 80% chance of a conclusive verdict, if `effect` is the true effect."""
        return fewest(lambda seeds: float(self.chance(effect, seeds)), min_seeds, max_seeds)

    def _error_and_freedom(self, seeds: NDArray[np.int64]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        return self.spread * np.sqrt(2 / seeds), (seeds - 1) * (1 if self.paired else 2)


def fewest(chance: Callable[[int], float], low: int, high: int) -> int | None:
    """The smallest count from `low` to `high` whose chance is at least 80%. The chance must grow with the count."""
    count = low + bisect_left(range(low, high + 1), True, key=lambda count: chance(count) >= POWER)
    return count if count <= high else None


def holm_levels(tests: int) -> Levels:
    return Levels(ALPHA / tests, ALPHA / tests)


def verdict_chance(
    effect: float, error: ArrayLike, freedom: ArrayLike, margin: float | None, levels: Levels
) -> NDArray[np.float64]:
    """The probability of a verdict other than `inconclusive`, given the true effect and the true standard error."""
    error, freedom = np.asarray(error)[..., None], np.asarray(freedom)[..., None]
    # The standard error is itself estimated, so average over quantiles of its distribution.
    estimated_error = error * np.sqrt(special.chdtri(freedom, QUANTILES) / freedom)
    # The verdict is inconclusive when the absolute measured effect lies between `equivalent_to` and `differs_from`.
    differs_from = special.stdtrit(freedom, 1 - levels.two_sided / 2) * estimated_error
    one_sided_width = special.stdtrit(freedom, 1 - levels.one_sided) * estimated_error
    equivalent_to = np.clip((margin or 0) - one_sided_width, 0, differs_from)
    inconclusive = sum(
        special.ndtr((differs_from - centre) / error) - special.ndtr((equivalent_to - centre) / error)
        for centre in (effect, -effect)
    )
    return np.asarray(1 - np.mean(inconclusive, -1))


def detectable_effect(error: float, freedom: float, levels: Levels) -> float:
    """The smallest true effect that is detected with 80% power."""
    return float(error * special.stdtrit(freedom, [1 - levels.two_sided / 2, POWER]).sum())


def seed_range(model: PowerModel, estimate: Estimate, min_seeds: int) -> tuple[int | None, int | None]:
    """The 10% and 90% points of the seeds needed, over the true effects and spreads that fit `estimate`.

    None stands for more than `MAX_SEEDS`.
    """
    spread_ratios = np.sqrt(estimate.freedom / special.chdtri(estimate.freedom, QUANTILES))[:, None]
    effects = np.abs(estimate.effect + estimate.error * spread_ratios * special.ndtri(QUANTILES))
    spreads = np.broadcast_to(model.spread * spread_ratios, effects.shape)
    # The normal approximation is enough to order the cases by how hard they are to decide.
    two_sided, one_sided = special.ndtri([1 - ALPHA / model.tests / 2, 1 - ALPHA / model.tests]) + special.ndtri(POWER)
    ease = np.maximum(effects / two_sided, ((model.margin or 0) - effects) / one_sided) / spreads
    order = np.argsort(-ease, axis=None)
    low, high = (
        PowerModel(spreads.flat[case], model.margin, model.tests, model.paired).seeds_to_decide(
            effects.flat[case], min_seeds
        )
        for case in (order[math.floor(share * len(order))] for share in (0.1, 0.9))
    )
    return low, high


def pilot_widening(freedom: int) -> float:
    """The factor by which standard errors are multiplied after a pilot with these degrees of freedom.

    A pilot that underestimates the standard deviation by chance stops early and keeps its underestimate. In simulations
    that gave up to 7% false verdicts, or 9% if paired. 0.6 is about the smallest constant that keeps the rate at 5%,
    for pilots of 3 to 10 seeds and any margin.
    """
    return 1 + 0.6 / freedom


def final_seeds(power_model: PowerModel, pilot: int, max_seeds: int) -> int:
    """The fewest seeds with 80% power to show equivalence when the true effect is zero, up to `max_seeds`.

    The same number of seeds detects an effect larger than the margin about as reliably.
    """
    return pilot if power_model.spread == 0 else power_model.seeds_to_decide(0, pilot, max_seeds) or max_seeds
