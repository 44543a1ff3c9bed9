"""Turns contrasts into verdicts, corrected for multiple comparisons."""

from dataclasses import dataclass
from itertools import repeat
from math import sqrt
from typing import Any, Literal, NamedTuple

from ablate.analysis import contrasts, fractional, sequential, statistics
from ablate.analysis.activity import Activity, activity
from ablate.analysis.collapses import collapsed_runs
from ablate.analysis.contrasts import Contrast, difference
from ablate.analysis.equal_tokens import EqualTokens, at_equal_tokens
from ablate.analysis.power import PowerModel, seed_range
from ablate.analysis.runs import Change, Run, by_arm, changes, mean_of
from ablate.analysis.statistics import ALPHA, Estimate, PValues, is_significant
from ablate.records.manifest import Cell, Criterion, Difference, Manifest, Record, Role
from ablate.records.screens import Shift

Verdict = Literal["helps", "hurts", "equivalent", "inconclusive"]
Size = Literal["within the margin", "beyond the margin"]
INTERACTION_VERDICTS = {"helps": "differs", "hurts": "differs", "equivalent": "same", "inconclusive": "inconclusive"}


class Tested(Record):
    """The result of one test. docs/records.md describes the fields of these records, under report.json.

    A field with a default is missing from the reports of release 0.1.0.
    """

    cell: Cell
    effect: float | None
    low: float | None
    high: float | None
    p: float | None
    p_adjusted: float | None
    p_equivalent_adjusted: float | None
    verdict: str
    provisional: bool
    confidence: float = 1 - ALPHA
    assumption: str = ""


class Effect(Activity, Tested):
    """The effect of an arm or a factor."""

    verdict: Verdict
    direction: Literal["better", "worse"] | None = None
    size: Size | None = None
    at_most: float | None = None
    gain_below_margin: bool = False
    collapses: int = 0
    runs_ended: int = 0
    collapse_bound: float | None = None
    n: int = 0
    n_baseline: int = 0


class Comparison(Effect):
    arm: str
    baseline: str
    role: Role
    mean: float | None
    mean_baseline: float | None
    seeds_needed: int | None
    seeds_needed_range: tuple[int | None, int | None] | None = None
    hours_per_seed: float | None = None
    next_look: int | None = None
    collapse_rate: float | None
    collapse_rate_baseline: float | None
    effect_without_collapsed: float | None
    equal_tokens: EqualTokens | None
    differences: list[Difference]


class MainEffect(Effect):
    factor: str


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
    changes: list[Change]
    """Each comparison or, in a fractional factorial, each main effect, with the runs that its verdict uses."""


class Judged(NamedTuple):
    change: Change
    contrast: Contrast
    estimate: Estimate | None
    fields: dict[str, Any]


def judge(estimates: list[Estimate | None], criterion: Criterion) -> list[dict[str, Any]]:
    """Give verdicts for one family of tests, which share Holm's correction."""
    adjusted = statistics.corrected(estimates, repeat(criterion.margin), criterion.sign)
    return [_judgement(*test, criterion) for test in zip(estimates, adjusted, strict=True)]


def size_of(p_values: PValues) -> Size | None:
    if is_significant(p_values.within_margin):
        return "within the margin"
    return "beyond the margin" if is_significant(p_values.beyond_margin) else None


def judge_changes(manifest: Manifest, runs: list[Run]) -> list[Judged]:
    """Test the sweep's comparisons, followed by its main effects, as one family in the way that its design needs."""
    subjects, criterion = changes(manifest, runs), manifest.criterion
    if manifest.looks:
        return [
            Judged(
                Change(change.name, *(side for _, side in look.contrast.parts)),
                look.contrast,
                look.estimate,
                _judgement(look.estimate, look.p_values, criterion) | {"next_look": look.next_seeds},
            )
            for change, look in zip(subjects, sequential.replay(manifest, runs), strict=True)
        ]
    family = [difference(change.runs, change.baseline_runs) for change in subjects]
    if manifest.fractional:
        estimates = fractional.main_effects(manifest, runs)
    else:
        for (factor,), _, contrast in contrasts.factorial(manifest, runs, 1):
            sides = ([run for weight, side in contrast.parts if weight * sign > 0 for run in side] for sign in (1, -1))
            subjects.append(Change(factor, *sides))
            family.append(contrast)
        estimates = [contrast.estimate for contrast in family]
    return list(map(Judged, subjects, family, estimates, judge(estimates, criterion)))


def decide(manifest: Manifest, runs: list[Run], shifts: dict[str, list[Shift]] | None = None) -> Verdicts:
    judged, whole = judge_changes(manifest, runs), changes(manifest, runs)
    count, first_factor = len(whole), 0 if manifest.fractional else len(whole)
    # Under looks, an arm may have run more seeds than its verdict used. A factor's runs are not repeats of one another.
    sides = [(change.runs, change.baseline_runs) for change in whole[:first_factor]]
    sides += [(each.change.runs, []) for each in judged[first_factor:]]
    effects = [
        _effect(manifest, each, shifts or {}) | _collapses(*pair) for each, pair in zip(judged, sides, strict=True)
    ]
    if _awaits_other_arms(manifest, runs, judged):
        effects = [fields | {"provisional": True} for fields in effects]
    return Verdicts(
        [_comparison(each, fields, len(judged)) for each, fields in zip(judged[:first_factor], effects, strict=False)],
        [MainEffect(factor=judged[n].change.name, **effects[n]) for n in range(first_factor, len(judged))],
        [] if manifest.fractional else _interactions(manifest, runs),
        [each.change for each in judged[:count]],
    )


def _awaits_other_arms(manifest: Manifest, runs: list[Run], judged: list[Judged]) -> bool:
    """Whether pending runs can still change the verdict of an arm whose own runs have all ended.

    Holm's correction counts only the tests that can be made so far, and a pilot needs every arm to set the seed count.
    Looks need no such mark, because a look gives no verdict until all its runs have ended.
    """
    pending = {run for run in runs if run.outcome.status == "pending"}
    if manifest.pilot and len(manifest.seeds) == manifest.pilot.pilot and pending:
        return True
    untested = [each.change for each in judged if not each.estimate and not manifest.looks]
    return any(run in pending for change in untested for run in (*change.runs, *change.baseline_runs))


def _judgement(estimate: Estimate | None, p_values: PValues, criterion: Criterion) -> dict[str, Any]:
    direction, size = None, size_of(p_values)
    if estimate and is_significant(p_values.differs):
        direction = "better" if estimate.effect * criterion.sign > 0 else "worse"
    by_direction = {"better": "helps", "worse": "hurts", None: "inconclusive"}
    return {
        "verdict": "equivalent" if size == "within the margin" else by_direction[direction],
        "direction": direction,
        "size": size,
        "p_adjusted": p_values.differs,
        "p_equivalent_adjusted": p_values.within_margin,
        "at_most": estimate and estimate.greatest_gain(criterion.sign),
        "gain_below_margin": is_significant(p_values.gain_below_margin),
        "confidence": 1 - (estimate.levels.two_sided if estimate else ALPHA),
        "assumption": estimate.assumption if estimate else "",
    }


def _interactions(manifest: Manifest, runs: list[Run]) -> list[Interaction]:
    """These are corrected as a family of their own."""
    if manifest.looks:  # Later seeds were run or not depending on the scores, which would bias these tests.
        runs = [run for arms in by_arm(runs) for arm_runs in arms.values() for run in arm_runs[: manifest.looks[0]]]
    tests = [
        ({"arm": first, "by": second, "levels": ["on", "off"], "cell": cell}, contrast)
        for (first, second), cell, contrast in contrasts.factorial(manifest, runs, 2)
    ] + [
        ({"arm": arm, "by": key, "levels": levels, "cell": {}}, contrast)
        for arm, key, levels, contrast in contrasts.across_cells(manifest, runs)
    ]
    judgements = judge([contrast.estimate for _, contrast in tests], manifest.criterion)
    return [
        Interaction.model_validate(
            {**labels, **contrast.summary(), **judgement}
            | {"verdict": INTERACTION_VERDICTS[judgement["verdict"]], "provisional": contrast.provisional}
        )
        for (labels, contrast), judgement in zip(tests, judgements, strict=True)
    ]


def _effect(manifest: Manifest, judged: Judged, shifts: dict[str, list[Shift]]) -> dict[str, Any]:
    change, contrast = judged.change, judged.contrast
    summary = contrast.summary_with(judged.estimate)
    return {
        # Without the fit, the means of a fractional factorial that lacks runs mix up its factors.
        **(dict.fromkeys(summary) if manifest.fractional and not judged.estimate and contrast.provisional else summary),
        **judged.fields,
        **dict(activity(manifest, change, shifts)),
        "cell": change.cell,
        "provisional": contrast.provisional or bool(judged.fields.get("next_look")),
        "n": sum(run.score is not None for run in change.runs),
        "n_baseline": sum(run.score is not None for run in change.baseline_runs),
    }


def _collapses(runs: list[Run], baseline_runs: list[Run]) -> dict[str, Any]:
    count, ended = len(collapsed_runs(runs, baseline_runs)), sum(run.ended for run in runs)
    return {"collapses": count, "collapse_bound": statistics.rate_bound(count, ended), "runs_ended": ended}


def _comparison(judged: Judged, fields: dict[str, Any], tests: int) -> Comparison:
    arm, baseline, variant = judged.change.runs, judged.change.baseline_runs, judged.change.runs[0].variant
    (_, arm_scores), (_, baseline_scores) = judged.contrast.terms
    arm_survivors, baseline_survivors = ([run for run in runs if not run.collapsed] for runs in (arm, baseline))
    hours = [mean_of(run.cost()[1] for run in runs if run.outcome.status == "finished") for runs in (arm, baseline)]
    return Comparison(
        arm=variant.arm,
        baseline=baseline[0].variant.arm,
        role=variant.role,
        mean=mean_of(arm_scores),
        mean_baseline=mean_of(baseline_scores),
        hours_per_seed=sum(filter(None, hours)) if all(hours) else None,
        collapse_rate=mean_of(run.collapsed for run in arm if run.ended),
        collapse_rate_baseline=mean_of(run.collapsed for run in baseline if run.ended),
        effect_without_collapsed=difference(arm_survivors, baseline_survivors).summary()["effect"],
        equal_tokens=at_equal_tokens(arm, baseline),
        differences=variant.differences,
        **_seeds_needed(judged, tests),
        **fields | {"n": len(arm_scores), "n_baseline": len(baseline_scores)},
    )


def _seeds_needed(judged: Judged, tests: int) -> dict[str, Any]:
    if not (estimate := judged.estimate) or judged.fields["verdict"] != "inconclusive":
        return {"seeds_needed": None}
    counts = [len(scores) for _, scores in judged.contrast.terms]
    spread = estimate.error / sqrt(sum(1 / count for count in counts))
    model = PowerModel(spread, judged.change.runs[0].criterion.margin, tests, judged.contrast.is_paired)
    return {
        "seeds_needed": model.seeds_to_decide(estimate.effect, min(counts) + 1),
        "seeds_needed_range": seed_range(model, estimate, min(counts) + 1),
    }
