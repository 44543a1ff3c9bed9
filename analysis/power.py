"""Power analysis. It assumes normally distributed scores, and Holm's strictest significance level for every test."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from ablate.analysis.statistics import ALPHA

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
        error, freedom = self._error_and_freedom(np.asarray(seeds)[..., None])
        # The standard error is itself estimated, so average over quantiles of its distribution.
        estimated_error = error * np.sqrt(special.chdtri(freedom, QUANTILES) / freedom)
        # The verdict is inconclusive when the absolute measured effect lies between `equivalent_to` and `differs_from`.
        differs_from = special.stdtrit(freedom, 1 - ALPHA / self.tests / 2) * estimated_error
        one_sided_width = special.stdtrit(freedom, 1 - ALPHA / self.tests) * estimated_error
        equivalent_to = np.clip((self.margin or 0) - one_sided_width, 0, differs_from)
        inconclusive = sum(
            special.ndtr((differs_from - centre) / error) - special.ndtr((equivalent_to - centre) / error)
            for centre in (effect, -effect)
        )
        return np.asarray(1 - np.mean(inconclusive, -1))

    def detectable(self, seeds: int) -> float:
        """The smallest true effect that is detected with 80% power."""
        error, freedom = self._error_and_freedom(np.asarray(seeds))
        return float(error * special.stdtrit(freedom, [1 - ALPHA / self.tests / 2, POWER]).sum())

    def seeds_to_decide(self, effect: float, min_seeds: int, max_seeds: int = MAX_SEEDS) -> int | None:
        """The fewest seeds with an 80% chance of a conclusive verdict, if `effect` is the true effect."""
        for start in range(min_seeds, max_seeds + 1, 50):
            counts = np.arange(start, min(start + 50, max_seeds + 1))
            if len(enough := counts[self.chance(effect, counts) >= POWER]):
                return int(enough[0])
        return None

    def _error_and_freedom(self, seeds: NDArray[np.int64]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        return self.spread * np.sqrt(2 / seeds), (seeds - 1) * (1 if self.paired else 2)


def pooled_spread(groups: Iterable[Sequence[float]]) -> float | None:
    """The pooled standard deviation within groups. It does not depend on their means, so it reveals no effect."""
    usable = [scores for scores in groups if len(scores) > 1]
    if not usable:
        return None
    squares = sum(float(np.var(scores)) * len(scores) for scores in usable)
    return float(np.sqrt(squares / sum(len(scores) - 1 for scores in usable)))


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
