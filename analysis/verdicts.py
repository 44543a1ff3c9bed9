"""Turns contrasts into verdicts, with Holm's correction for multiple comparisons."""

from dataclasses import dataclass
from itertools import repeat
from math import sqrt
from statistics import fmean
from typing import Any, Literal

import numpy as np

from ablate.analysis import contrasts, statistics
from ablate.analysis.contrasts import Contrast, difference
from ablate.analysis.power import PowerModel
from ablate.analysis.runs import Run, mean_of, pairs
from ablate.analysis.statistics import ALPHA, Estimate
from ablate.records.manifest import Cell, Criterion, Difference, Manifest, Record, Role

Verdict = Literal["helps", "hurts", "equivalent", "inconclusive"]
TOKEN_RATIO_THRESHOLD = 1.2


class Tested(Record):
    """The result of one test. docs/records.md describes the fields of these records, under report.json."""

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
    """The effect of `arm` (an arm or a factor) when `by` is `levels[0]`, minus its effect when it is `levels[1]`."""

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
    """Give verdicts for one family of tests, which share Holm's correction."""
    judgements, adjusted = [], statistics.corrected(estimates, repeat(criterion.margin))
    for estimate, (p_differs, p_equivalent) in zip(estimates, adjusted, strict=True):
        verdict: Verdict = "inconclusive"
        if p_equivalent is not None and p_equivalent < ALPHA:
            verdict = "equivalent"
        elif estimate and p_differs is not None and p_differs < ALPHA:
            verdict = "helps" if (estimate.effect > 0) == (criterion.goal == "max") else "hurts"
        judgements.append({"verdict": verdict, "p_adjusted": p_differs, "p_equivalent_adjusted": p_equivalent})
    return judgements


def decide(manifest: Manifest, runs: list[Run]) -> Verdicts:
    """Comparisons and main effects are corrected as one family of tests, and interactions as another."""
    criterion, differences = manifest.criterion, [difference(*pair) for pair in pairs(runs, manifest.baseline)]
    main_effects = list(contrasts.factorial(manifest, runs, 1))
    results = _test_family([*differences, *(contrast for *_, contrast in main_effects)], criterion)
    interactions = [
        ({"arm": first, "by": second, "levels": ["on", "off"], "cell": cell}, contrast)
        for (first, second), cell, contrast in contrasts.factorial(manifest, runs, 2)
    ] + [
        ({"arm": arm, "by": key, "levels": levels, "cell": {}}, contrast)
        for arm, key, levels, contrast in contrasts.across_cells(manifest, runs)
    ]
    interaction_verdicts = {
        "helps": "differs",
        "hurts": "differs",
        "equivalent": "same",
        "inconclusive": "inconclusive",
    }
    interaction_results = _test_family([contrast for _, contrast in interactions], criterion)
    return Verdicts(
        [_comparison(contrast, result, len(results)) for contrast, result in zip(differences, results, strict=False)],
        [
            MainEffect(factor=name, cell=cell, **result)
            for ((name,), cell, _), result in zip(main_effects, results[len(differences) :], strict=True)
        ],
        [
            Interaction.model_validate(labels | result | {"verdict": interaction_verdicts[result["verdict"]]})
            for (labels, _), result in zip(interactions, interaction_results, strict=True)
        ],
    )


def _test_family(family: list[Contrast], criterion: Criterion) -> list[dict[str, Any]]:
    judgements = judge([contrast.estimate for contrast in family], criterion)
    return [
        {**contrast.summary(), **judgement, "provisional": contrast.provisional}
        for contrast, judgement in zip(family, judgements, strict=True)
    ]


def _comparison(contrast: Contrast, result: dict[str, Any], tests: int) -> Comparison:
    (_, arm), (_, baseline) = contrast.parts
    (_, arm_scores), (_, baseline_scores) = contrast.terms
    variant, seeds_needed = arm[0].variant, None
    if contrast.estimate and result["verdict"] == "inconclusive":
        spread = contrast.estimate.error / sqrt(1 / len(arm_scores) + 1 / len(baseline_scores))
        power_model = PowerModel(spread, arm[0].criterion.margin, tests, contrast.is_paired)
        seeds_needed = power_model.seeds_to_decide(
            contrast.estimate.effect, min(len(arm_scores), len(baseline_scores)) + 1
        )
    without_diverged = [[run for run in runs if not run.collapsed] for runs in (arm, baseline)]
    return Comparison(
        cell=variant.cell,
        arm=variant.arm,
        baseline=baseline[0].variant.arm,
        role=variant.role,
        n=len(arm_scores),
        n_baseline=len(baseline_scores),
        mean=mean_of(arm_scores),
        mean_baseline=mean_of(baseline_scores),
        seeds_needed=seeds_needed,
        collapse_rate=mean_of(run.collapsed for run in arm if run.ended),
        collapse_rate_baseline=mean_of(run.collapsed for run in baseline if run.ended),
        effect_without_collapsed=difference(*without_diverged).summary()["effect"],
        equal_tokens=_at_equal_tokens(arm, baseline),
        differences=variant.differences,
        **result,
    )


def _at_equal_tokens(arm: list[Run], baseline: list[Run]) -> EqualTokens | None:
    """Compare the arms at an equal token budget, if one generated many more tokens than the other.

    The more expensive arm is scored at its last evaluations within the cheaper arm's budget. The cheaper arm's curve is
    interpolated at the same token counts, because its evaluations are closer together.
    """
    token_curves = [_token_curves(runs) for runs in (arm, baseline)]
    if not all(token_curves):
        return None
    ratio = fmean(spent[-1] for _, spent in token_curves[0]) / fmean(spent[-1] for _, spent in token_curves[1])
    if 1 / TOKEN_RATIO_THRESHOLD < ratio < TOKEN_RATIO_THRESHOLD:
        return None
    expensive, cheap = token_curves if ratio > 1 else token_curves[::-1]
    budget, expensive_run = min(spent[-1] for _, spent in cheap), (arm if ratio > 1 else baseline)[0]
    tokens_at_step = {
        step: fmean(np.interp(step, *token_curve) for token_curve in expensive) for step in expensive_run.schedule[1:]
    }
    steps = [step for step in tokens_at_step if tokens_at_step[step] <= budget][-expensive_run.criterion.score_last :]

    def score(run: Run) -> float | None:
        curve = run.curve(run.criterion.metric)
        if run.score is None or not steps:
            return None
        if run.variant is expensive_run.variant:
            return mean_of(map(curve.get, steps))
        if not (run_curves := _token_curves([run])):
            return run.score
        tokens = np.interp(list(curve), *run_curves[0])
        return float(np.interp([tokens_at_step[step] for step in steps], tokens, list(curve.values())).mean())

    tokens = tokens_at_step[steps[-1]] if steps else budget
    return EqualTokens(ratio=ratio, tokens=tokens, **difference(arm, baseline, score=score).summary())


def _token_curves(runs: list[Run]) -> list[tuple[list[int], list[float]]]:
    """For each finished run, its steps and the cumulative number of tokens generated at each step."""
    totals = [run.metrics.series("tokens/total") for run in runs if run.outcome.status == "finished"]
    return [([0, *series], [0, *series.values()]) for series in totals if series]
