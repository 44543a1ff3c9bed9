"""Group-sequential tests with seeds as blocks, for `seeds: {looks: [...]}`.

Every decision is a function of the stored scores alone, so a sweep that was killed reaches the same ones.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import special

from ablate.analysis import statistics
from ablate.analysis.contrasts import Contrast, difference
from ablate.analysis.runs import Run, by_arm, pairs
from ablate.analysis.statistics import ALPHA, Estimate, Levels, PValues, is_significant
from ablate.records.manifest import Manifest

# The levels are exact only for a known variance. Spending less on differences allows for an estimated one.
TOTAL_LEVELS = Levels(two_sided=0.04, one_sided=ALPHA)
GRID_POINTS = 400


@dataclass(frozen=True)
class Look:
    """One comparison, at the last look that it reached."""

    contrast: Contrast
    estimate: Estimate | None
    p_values: PValues
    """Scaled so that, as with Holm's correction, a p-value below 0.05 is significant."""
    next_seeds: int | None
    """The seeds that it needs for its next test, or None if it has stopped."""


def replay(manifest: Manifest, runs: list[Run]) -> list[Look]:
    """Make each look in turn, as far as the runs have ended. Returns one result for each of `pairs`."""
    looks, criterion, comparisons = tuple(manifest.looks), manifest.criterion, pairs(runs, manifest.baseline)
    results: dict[int, Look] = {}
    p_values, planned = [PValues()] * len(comparisons), [min(map(len, pair)) for pair in comparisons]
    for index, seeds in enumerate(looks):
        cells = [{arm: arm_runs[:seeds] for arm, arm_runs in arms.items()} for arms in by_arm(runs)]
        is_complete = all(run.ended for arms in cells for arm_runs in arms.values() for run in arm_runs)
        spreads = {repr(arms[manifest.baseline][0].variant.cell): block_spread(arms) for arms in cells}
        due = {
            n: difference(arm[:seeds], baseline[:seeds])
            for n, (arm, baseline) in enumerate(comparisons)
            if not _is_decided(p_values[n]) and (planned[n] == seeds if manifest.has_stopped else planned[n] >= seeds)
        }
        estimates = {n: _estimate(each, spreads[repr(each.parts[0][1][0].variant.cell)]) for n, each in due.items()}
        next_seeds = None if manifest.has_stopped else (*looks, None)[index + 1] if is_complete else seeds
        p_values = [PValues() if n in due else p for n, p in enumerate(p_values)]
        while due:  # As in Holm's method, each rejected hypothesis relaxes the level for the others of its kind.
            open_differences = sum(not is_significant(p.differs) for p in p_values)
            open_margins = sum(not is_significant(p.within_margin) for p in p_values)
            levels = Levels(
                levels_at(looks, open_differences)[index].two_sided, levels_at(looks, open_margins)[index].one_sided
            )
            for n, contrast in due.items():
                estimate = (known := estimates[n]) and replace(known, levels=levels)
                if estimate and is_complete:
                    p_values[n] = _scaled(estimate.p_values(criterion.margin, criterion.sign), levels)
                results[n] = Look(contrast, estimate, p_values[n], None if _is_decided(p_values[n]) else next_seeds)
            remaining = {n: contrast for n, contrast in due.items() if not _is_decided(p_values[n])}
            due = remaining if len(remaining) < len(due) else {}
        if not is_complete and not manifest.has_stopped:
            break
    return [results[n] for n in range(len(comparisons))]


def next_seed_counts(manifest: Manifest, runs: list[Run]) -> list[int] | None:
    """Each variant's seeds at the look after the one that `runs` complete, or None if the sweep ends here."""
    counts = [len(variant.run_ids) for variant in manifest.variants]
    seeds = next((seeds for seeds in manifest.looks if seeds > max(counts)), max(counts))
    undecided = [look for look in replay(manifest, runs) if look.next_seeds]
    continuing = {id(side[0].variant) for look in undecided for _, side in look.contrast.parts}
    # A claim is tested once, on all the seeds, so the arms that it names never stop early.
    claimed = {arm for claim in manifest.claims for each in claim.expect for arm in (each.arm, each.against)}
    new_counts = [
        seeds if variant.arm in claimed or id(variant) in continuing else count
        for variant, count in zip(manifest.variants, counts, strict=True)
    ]
    return new_counts if new_counts != counts else None


@cache
def levels_at(looks: tuple[int, ...], open_tests: int) -> list[Levels]:
    """The significance levels at each look."""
    two_sided = _nominal_levels(looks, TOTAL_LEVELS.two_sided / open_tests, sides=2)
    return list(map(Levels, two_sided, _nominal_levels(looks, TOTAL_LEVELS.one_sided / open_tests, sides=1)))


def block_spread(arms: dict[str, list[Run]]) -> tuple[float, int] | None:
    """The standard deviation of a score once its arm's and its seed's means are removed, and its degrees of freedom.

    Arms may have stopped at different seeds. Each score is therefore compared with the mean of its arm's earlier
    seeds, which gives residuals that are independent from seed to seed (Helmert contrasts).
    """
    rows = [[run.score for run in arm_runs] for arm_runs in arms.values() if arm_runs[0].variant.role == "arm"]
    unscored = {n for row in rows for n, score in enumerate(row) if score is None}
    distinct: list[list[float]] = []
    for row in sorted(rows, key=len, reverse=True):
        scores = [score for n, score in enumerate(row) if score is not None and n not in unscored]
        if not any(scores == other[: len(scores)] for other in distinct):  # A copy of an arm would hide the noise.
            distinct.append(scores)
    squares, freedom = 0.0, 0
    for n in range(1, len(distinct[0])):
        residuals = [scores[n] - sum(scores[:n]) / n for scores in distinct if len(scores) > n]
        mean = sum(residuals) / len(residuals)
        squares += n / (n + 1) * sum((residual - mean) ** 2 for residual in residuals)
        freedom += len(residuals) - 1
    if not freedom or (spread := math.sqrt(squares / freedom)) <= statistics.rounding_tolerance(distinct[0]):
        return None
    return spread, freedom


def _is_decided(p_values: PValues) -> bool:
    return is_significant(p_values.differs) or is_significant(p_values.within_margin)


def _estimate(contrast: Contrast, block: tuple[float, int] | None) -> Estimate | None:
    """The blocks give the degrees of freedom. An arm that is noisier than the others keeps its own, larger error."""
    own, seeds = contrast.estimate, len(contrast.terms[0][1])
    if not block or seeds < 2 or contrast.parts[0][1][0].variant.role != "arm":
        return own
    error = max(block[0] * math.sqrt(2 / seeds), own.error if own else 0)
    return Estimate(statistics.weighted_means(contrast.terms), error, block[1])


def _scaled(p_values: PValues, levels: Levels) -> PValues:
    thresholds = PValues(levels.two_sided, levels.one_sided, levels.two_sided, levels.one_sided)
    return PValues(
        *(p and level and min(1.0, p * ALPHA / level) for p, level in zip(p_values, thresholds, strict=True))
    )


def _nominal_levels(looks: tuple[int, ...], alpha: float, sides: int) -> list[float]:
    """The p-value thresholds that spend alpha x (seeds / most seeds)^2 by each look (Lan and DeMets).

    The sum of the seeds' differences is a random walk. Its distribution among the sweeps that have not stopped is
    carried from look to look on a grid.
    """
    from scipy.optimize import brentq  # Slow to import, and needed only here.

    def excess(z: float, budget: float, seeds: int, step: float) -> float:
        bound = z * math.sqrt(seeds)
        crossing = special.ndtr((sums - bound) / step) + (sides == 2) * special.ndtr((-bound - sums) / step)
        return float(mass @ crossing - budget)

    sums, mass, levels = np.zeros(1), np.ones(1), []
    for earlier, seeds in zip((0, *looks), looks, strict=False):
        step, budget = math.sqrt(seeds - earlier), alpha * (seeds**2 - earlier**2) / looks[-1] ** 2
        z = brentq(excess, 0, 12, (budget, seeds, step))
        levels.append(float(sides * special.ndtr(-z)))
        edges = np.linspace(-z if sides == 2 else -6, z, GRID_POINTS + 1) * math.sqrt(seeds)
        mass = np.diff(special.ndtr((edges[:, None] - sums) / step), axis=0) @ mass
        sums = (edges[1:] + edges[:-1]) / 2
    return levels
