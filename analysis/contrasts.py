"""Weighted sums of arms' mean scores: a difference, a factor's main effect, or an interaction."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from operator import attrgetter

from ablate.analysis import statistics
from ablate.analysis.runs import Run, by_arm, pairs
from ablate.analysis.statistics import Estimate, Term
from ablate.records.manifest import Cell, Manifest, show

Weighted = tuple[float, list[Run]]


@dataclass(frozen=True)
class Contrast:
    parts: Sequence[Weighted]
    score: Callable[[Run], float | None] = attrgetter("score")

    @property
    def is_paired(self) -> bool:
        """The noise control deliberately uses different seeds, so it is never paired."""
        return all(runs and runs[0].criterion.paired and not runs[0].variant.seeds for _, runs in self.parts)

    @property
    def provisional(self) -> bool:
        return any(run.score is None for _, runs in self.parts for run in runs)

    @cached_property
    def terms(self) -> list[Term]:
        """Arms with the same sign and the same seeds are summed, seed by seed, into one term.

        A factor with no effect on training gives identical runs in different arms, which are not independent data.
        """
        scores_by_arm = [
            {run.seed: score for run in runs if (score := self.score(run)) is not None} for _, runs in self.parts
        ]
        shared_seeds = [seed for seed in scores_by_arm[0] if all(seed in seed_scores for seed_scores in scores_by_arm)]
        merged: dict[tuple[bool, frozenset[int | str]], dict[int | str, float]] = {}
        for (weight, _), seed_scores in zip(self.parts, scores_by_arm, strict=True):
            seeds = shared_seeds if self.is_paired else list(seed_scores)
            sums = merged.setdefault((weight > 0, frozenset(seeds)), dict.fromkeys(seeds, 0.0))
            sums |= {seed: sums[seed] + abs(weight) * seed_scores[seed] for seed in seeds}
        return [(1 if is_added else -1, list(sums.values())) for (is_added, _), sums in merged.items()]

    @cached_property
    def estimate(self) -> Estimate | None:
        estimate = (statistics.paired if self.is_paired else statistics.welch)(self.terms)
        return estimate and replace(estimate, error=estimate.error * self.parts[0][1][0].widening)

    def summary(self) -> dict[str, float | None]:
        """The effect, with its unadjusted confidence interval and p-value if a test is possible."""
        low, high = self.estimate.interval if self.estimate else (None, None)
        effect = statistics.weighted_means(self.terms) if all(scores for _, scores in self.terms) else None
        return {"effect": effect, "low": low, "high": high, "p": self.estimate.p if self.estimate else None}


def difference(arm: list[Run], baseline: list[Run], **options: Callable[[Run], float | None]) -> Contrast:
    return Contrast([(1, arm), (-1, baseline)], **options)


def factorial(manifest: Manifest, runs: list[Run], order: int) -> Iterator[tuple[list[str], Cell, Contrast]]:
    """Yield the main effects if `order` is 1, and the two-factor interactions if it is 2.

    Each contrast is averaged over the settings of the other factors for which all the arms that it needs exist.
    """
    for arms in by_arm(runs) if manifest.factors else ():
        runs_by_factors = {
            frozenset(arm_runs[0].variant.factors): arm_runs
            for arm_runs in arms.values()
            if arm_runs[0].variant.role == "arm"
        }
        for names in combinations(manifest.factors, order):
            enabled_sets = [
                {name for name, on in zip(names, flags, strict=True) if on} for flags in product((0, 1), repeat=order)
            ]
            backgrounds = [
                background
                for background in runs_by_factors
                if background.isdisjoint(names) and all(background | on in runs_by_factors for on in enabled_sets)
            ]
            parts = [
                ((-1) ** (order - len(on)) / len(backgrounds), runs_by_factors[background | on])
                for background in backgrounds
                for on in enabled_sets
            ]
            if parts:
                yield list(names), parts[0][1][0].variant.cell, Contrast(parts)


def across_cells(manifest: Manifest, runs: list[Run]) -> Iterator[tuple[str, str, list[str], Contrast]]:
    """Yield (arm, key, two values of the key, contrast): the arm's effect at the first value minus that at the second.

    Each contrast is averaged over the settings of the other keys for which both values were run.
    """
    effects: dict[str, list[tuple[Cell, list[Run], list[Run]]]] = {}
    for arm_runs, baseline_runs in pairs(runs, manifest.baseline):
        if arm_runs[0].variant.role == "arm":
            effects.setdefault(arm_runs[0].variant.arm, []).append((arm_runs[0].variant.cell, arm_runs, baseline_runs))
    for (arm, cells), key in product(effects.items(), manifest.variants[0].cell):
        levels: dict[str, dict[str, tuple[list[Run], list[Run]]]] = {}
        for cell, arm_runs, baseline_runs in cells:
            levels.setdefault(show(cell[key]), {})[repr(cell | {key: None})] = arm_runs, baseline_runs
        for first, second in combinations(levels, 2):
            backgrounds = [background for background in levels[first] if background in levels[second]]
            parts = [
                (sign * side / len(backgrounds), arm_runs)
                for background in backgrounds
                for level, sign in ((second, 1), (first, -1))
                for side, arm_runs in zip((1, -1), levels[level][background], strict=True)
            ]
            if parts:
                yield arm, key, [second, first], Contrast(parts)
