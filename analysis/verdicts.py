"""From contrasts to verdicts, with the correction for making several."""

from dataclasses import dataclass
from itertools import repeat
from math import sqrt
from statistics import fmean
from typing import Any, Literal

import numpy as np

from ablate.analysis import contrasts, statistics
from ablate.analysis.contrasts import Contrast, difference
from ablate.analysis.power import Outlook
from ablate.analysis.runs import Run, mean_of, pairs
from ablate.analysis.statistics import ALPHA, Estimate
from ablate.records.manifest import Cell, Criterion, Difference, Manifest, Record, Role

Verdict = Literal["helps", "hurts", "equivalent", "inconclusive"]
UNLIKE_TOKENS = 1.2


class Tested(Record):
    """docs/records.md describes the fields of this and the next, as entries of report.json."""

    cell: Cell
    effect: float | None
    low: float | None
    high: float | None
    p: float | None
    p_adjusted: float | None
    p_equivalent_adjusted: float | None
    verdict: str
    provisional: bool


class EqualTokens(Record):
    ratio: float
    tokens: float
    effect: float | None
    low: float | None
    high: float | None
    p: float | None


class Comparison(Tested):
    arm: str
    baseline: str
    role: Role
    verdict: Verdict
    n: int
    n_baseline: int
    mean: float | None
    mean_baseline: float | None
    seeds_needed: int | None
    collapse_rate: float | None
    collapse_rate_baseline: float | None
    effect_without_collapsed: float | None
    equal_tokens: EqualTokens | None
    differences: list[Difference]


class MainEffect(Tested):
    factor: str
    verdict: Verdict


class Interaction(Tested):
    """How much the effect of `arm`, or of a factor, is larger at the first of `levels` of `by` than at the second."""

    arm: str
    by: str
    levels: list[str]
    verdict: Literal["differs", "same", "inconclusive"]


@dataclass(frozen=True)
class Verdicts:
    comparisons: list[Comparison]
    main_effects: list[MainEffect]
    interactions: list[Interaction]


def judge(estimates: list[Estimate | None], criterion: Criterion) -> list[dict[str, Any]]:
    """The verdicts of one family."""
    judgements, adjusted = [], statistics.corrected(estimates, repeat(criterion.margin))
    for estimate, (p_differs, p_inside) in zip(estimates, adjusted, strict=True):
        verdict: Verdict = "inconclusive"
        if p_inside is not None and p_inside < ALPHA:
            verdict = "equivalent"
        elif estimate and p_differs is not None and p_differs < ALPHA:
            verdict = "helps" if (estimate.effect > 0) == (criterion.goal == "max") else "hurts"
        judgements.append({"verdict": verdict, "p_adjusted": p_differs, "p_equivalent_adjusted": p_inside})
    return judgements


def decide(manifest: Manifest, runs: list[Run]) -> Verdicts:
    """All that can say `helps` or `hurts` is one family, and the interactions are another."""
    criterion, compared = manifest.criterion, [difference(*pair) for pair in pairs(runs, manifest.baseline)]
    mains = list(contrasts.factorial(manifest, runs, 1))
    tested = _tested([*compared, *(contrast for *_, contrast in mains)], criterion)
    subjects = [
        ({"arm": first, "by": second, "levels": ["on", "off"], "cell": cell}, contrast)
        for (first, second), cell, contrast in contrasts.factorial(manifest, runs, 2)
    ] + [
        ({"arm": arm, "by": key, "levels": levels, "cell": {}}, contrast)
        for arm, key, levels, contrast in contrasts.across_cells(manifest, runs)
    ]
    words = {"helps": "differs", "hurts": "differs", "equivalent": "same", "inconclusive": "inconclusive"}
    return Verdicts(
        [_comparison(contrast, found, len(tested)) for contrast, found in zip(compared, tested, strict=False)],
        [
            MainEffect(factor=name, cell=cell, **found)
            for ((name,), cell, _), found in zip(mains, tested[len(compared) :], strict=True)
        ],
        [
            Interaction.model_validate(subject | found | {"verdict": words[found["verdict"]]})
            for (subject, _), found in zip(subjects, _tested([each for _, each in subjects], criterion), strict=True)
        ],
    )


def _tested(family: list[Contrast], criterion: Criterion) -> list[dict[str, Any]]:
    judgements = judge([contrast.estimate for contrast in family], criterion)
    return [
        {**contrast.summary(), **judgement, "provisional": contrast.provisional}
        for contrast, judgement in zip(family, judgements, strict=True)
    ]


def _comparison(contrast: Contrast, tested: dict[str, Any], tests: int) -> Comparison:
    (_, arm), (_, baseline) = contrast.parts
    (_, own), (_, theirs) = contrast.terms
    variant, seeds_needed = arm[0].variant, None
    if contrast.estimate and tested["verdict"] == "inconclusive":
        spread = contrast.estimate.error / sqrt(1 / len(own) + 1 / len(theirs))
        outlook = Outlook(spread, arm[0].criterion.margin, tests, contrast.is_paired)
        seeds_needed = outlook.seeds_to_decide(contrast.estimate.effect, min(len(own), len(theirs)) + 1)
    steady = [[run for run in runs if not run.collapsed] for runs in (arm, baseline)]
    return Comparison(
        cell=variant.cell,
        arm=variant.arm,
        baseline=baseline[0].variant.arm,
        role=variant.role,
        n=len(own),
        n_baseline=len(theirs),
        mean=mean_of(own),
        mean_baseline=mean_of(theirs),
        seeds_needed=seeds_needed,
        collapse_rate=mean_of(run.collapsed for run in arm if run.ended),
        collapse_rate_baseline=mean_of(run.collapsed for run in baseline if run.ended),
        effect_without_collapsed=difference(*steady).summary()["effect"],
        equal_tokens=_at_equal_tokens(arm, baseline),
        differences=variant.differences,
        **tested,
    )


def _at_equal_tokens(arm: list[Run], baseline: list[Run]) -> EqualTokens | None:
    """Where one side generated many more tokens: the costlier side's last evaluations within the other's budget.

    It is the thriftier side that is interpolated, because its evaluations lie closer together.
    """
    spending = [_spending(runs) for runs in (arm, baseline)]
    if not all(spending):
        return None
    ratio = fmean(spent[-1] for _, spent in spending[0]) / fmean(spent[-1] for _, spent in spending[1])
    if 1 / UNLIKE_TOKENS < ratio < UNLIKE_TOKENS:
        return None
    costly, thrifty = spending if ratio > 1 else spending[::-1]
    budget, first = min(spent[-1] for _, spent in thrifty), (arm if ratio > 1 else baseline)[0]
    cost = {step: fmean(np.interp(step, *each) for each in costly) for step in first.schedule[1:]}
    steps = [step for step in cost if cost[step] <= budget][-first.criterion.score_last :]

    def score(run: Run) -> float | None:
        curve = run.curve(run.criterion.metric)
        if run.score is None or not steps:
            return None
        if run.variant is first.variant:
            return mean_of(map(curve.get, steps))
        if not (own := _spending([run])):
            return run.score
        tokens = np.interp(list(curve), *own[0])
        return float(np.interp([cost[step] for step in steps], tokens, list(curve.values())).mean())

    tokens = cost[steps[-1]] if steps else budget
    return EqualTokens(ratio=ratio, tokens=tokens, **difference(arm, baseline, score=score).summary())


def _spending(runs: list[Run]) -> list[tuple[list[int], list[float]]]:
    """For each run that finished, its steps and the tokens generated by then."""
    found = [run.metrics.series("tokens/total") for run in runs if run.outcome.status == "finished"]
    return [([0, *series], [0, *series.values()]) for series in found if series]
