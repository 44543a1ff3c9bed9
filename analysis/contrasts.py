"""Weighted sums of arms' mean scores: a difference, a factor's main effect, or an interaction."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from operator import attrgetter

import numpy as np

from ablate.analysis import statistics
from ablate.analysis.runs import Run, by_arm, pairs
from ablate.analysis.statistics import Estimate, Term
from ablate.records.manifest import Cell, Manifest, show

Weighted = tuple[float, list[Run]]
Score = Callable[[Run], float | None]
SCORE: Score = attrgetter("score")
EQUAL_VARIANCE = "that the arm varies over seeds as much as its baseline does"


@dataclass(frozen=True)
class Contrast:
    parts: Sequence[Weighted]
    score: Score = SCORE

    @property
    def is_paired(self) -> bool:
        """The noise control deliberately uses different seeds, so it is never paired."""
        return all(runs and runs[0].criterion.paired and not runs[0].variant.seeds for _, runs in self.parts)

    @property
    def provisional(self) -> bool:
        return any(run.score is None for _, runs in self.parts for run in runs)

    @cached_property
    def terms(self) -> list[Term]:
        """Arms with the same sign and the same seeds are averaged, seed by seed, into one term.

        A factor with no effect on training gives identical runs in different arms, which are not independent data.
        """
        shared_seeds = [seed for seed in self._scores[0] if all(seed in seed_scores for seed_scores in self._scores)]
        merged: dict[tuple[bool, frozenset[int | str]], list[tuple[float, list[float]]]] = {}
        order: dict[frozenset[int | str], list[int | str]] = {}
        for (weight, _), seed_scores in zip(self.parts, self._scores, strict=True):
            own_seeds = shared_seeds if self.is_paired else list(seed_scores)
            seeds = order.setdefault(key := frozenset(own_seeds), own_seeds)
            merged.setdefault((weight > 0, key), []).append((weight, [seed_scores[seed] for seed in seeds]))
        return [arms[0] if len(arms) == 1 else _averaged(arms) for arms in merged.values()]

    @cached_property
    def _scores(self) -> list[dict[int | str, float]]:
        return [{run.seed: score for run in runs if (score := self.score(run)) is not None} for _, runs in self.parts]

    @cached_property
    def estimate(self) -> Estimate | None:
        if not all(runs for _, runs in self.parts):
            return None
        rules, has_single_run = self.parts[0][1][0].rules, any(len(runs) == 1 for _, runs in self.parts)
        # These two tests take a mean of arms to be as noisy as one arm, which it is if they are copies.
        arms = [list(seed_scores.values()) for seed_scores in self._scores]
        if has_single_run and rules.spread and self.score is SCORE:
            return statistics.with_stated_spread(self.terms, arms, rules.spread)
        if self.is_paired:
            estimate = statistics.paired(self.terms)
        elif has_single_run or rules.equal_variance:
            estimate = (pooled := statistics.pooled(self.terms, arms)) and replace(pooled, assumption=EQUAL_VARIANCE)
        else:
            estimate = statistics.unpaired(self.terms)
        return estimate and replace(estimate, error=estimate.error * rules.widening)

    def summary(self) -> dict[str, float | None]:
        """The effect, with its unadjusted confidence interval and p-value if a test is possible."""
        return self.summary_with(self.estimate)

    def summary_with(self, estimate: Estimate | None) -> dict[str, float | None]:
        """The same, for a design that has its own way to estimate this contrast."""
        if estimate:
            low, high = estimate.interval
            return {"effect": estimate.effect, "low": low, "high": high, "p": estimate.p}
        effect = statistics.weighted_means(self.terms) if all(scores for _, scores in self.terms) else None
        return {"effect": effect, "low": None, "high": None, "p": None}


def _averaged(arms: list[tuple[float, list[float]]]) -> Term:
    weights, scores = zip(*arms, strict=True)
    return sum(weights), (np.dot(weights, scores) / sum(weights)).tolist()


def difference(arm: list[Run], baseline: list[Run], score: Score = SCORE) -> Contrast:
    return Contrast([(1, arm), (-1, baseline)], score)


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
