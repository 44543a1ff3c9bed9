"""Reasons, found in the finished runs, not to take a verdict at its word. Each gives its evidence and what to do."""

from collections.abc import Iterator

import numpy as np

from ablate.analysis.runs import Run, by_arm, mean_of, over_steps, pairs
from ablate.analysis.verdicts import Comparison
from ablate.records.environment import environment
from ablate.records.manifest import Manifest, Trap, show
from ablate.records.metrics import OVERLONG

Found = Iterator[tuple[str, str]]
# The other facts of a run's provenance, such as the number of cores, do not change its numbers.
UNLIKE_UPDATES = 1.5
MANY_FAULTS = 0.01
LEAST_HEADROOM = 0.05
ACCURACY = "eval/accuracy"


def find_traps(manifest: Manifest, runs: list[Run], comparisons: list[Comparison]) -> list[Trap]:
    """The traps that the plan foresaw, and those that only the runs show."""
    found: list[tuple[list[Run], Found]] = []
    for arms in by_arm(run for run in runs if run.ended):
        for arm, own in arms.items():
            of_every_arm = _inert(own), _grader_faults(own), _no_signal(own), _ended_early(own)
            found += [(own, each) for each in of_every_arm]
            found += [(own, _collapse(own))] if own[0].variant.role != "random_reward" else []
            found += [(own, _no_room(own))] if arm == manifest.baseline else []
    for (own, theirs), comparison in zip(pairs(runs, manifest.baseline), comparisons, strict=True):
        found += [(own, each) for each in (_mixed([*own, *theirs]), _tokens(comparison), _control(comparison))]
        found += [(own, _unlike_problems(own, theirs))]
        found += [(own, _step_size(own, theirs))] if comparison.role == "arm" else []
    return manifest.traps + [
        Trap(kind=kind, arm=own[0].variant.arm, cell=own[0].variant.cell, message=message)
        for own, each in found
        for kind, message in each
    ]


def _inert(runs: list[Run]) -> Found:
    for metric in sorted({name for run in runs for name in run.metrics.columns if name.startswith("trick/")}):
        trick = metric.removeprefix("trick/")
        is_known = trick in (*runs[0].variant.redundant, *runs[0].variant.inert)
        if not is_known and not any(run.metrics.values(metric).any() for run in runs):
            yield (
                "inert",
                f"{trick} never acted: {metric} was 0 at every step, so these runs say nothing about it. "
                f"`ablate tricks {trick}` says what it acts on: choose a setting in which that occurs.",
            )


def _no_signal(runs: list[Run]) -> Found:
    if over_steps(runs, "groups/no_signal") == 1:
        yield "no_signal", "No group ever held two different scores. Do the model, the data and the length limit fit?"


def _ended_early(runs: list[Run]) -> Found:
    mends = {"starved": "Use data with more mixed groups, or raise max_rounds.", "diverged": "Try a lower train.lr."}
    for status, mend in mends.items():
        if count := sum(run.outcome.status == status for run in runs):
            yield status, f"{count} of {len(runs)} runs {status}, so their scores are carried forward. {mend}"


def _grader_faults(runs: list[Run]) -> Found:
    def mean(*metrics: str) -> float:
        return sum(over_steps(runs, metric) or 0 for metric in metrics)

    config = runs[0].variant.config
    responses = config.get("rollout.prompts", 1) * config.get("rollout.group_size", 1)
    in_training = mean("grader/errors", "grader/timeouts") / responses
    in_evaluation = mean("eval/grader_errors", "eval/grader_timeouts")
    if max(in_training, in_evaluation) >= MANY_FAULTS:
        where = f"{in_training:.1%} of a training batch and {in_evaluation:.1%} of an evaluation"
        yield (
            "grader_errors",
            f"The grader failed or timed out on {where}. They scored 0 at most. See each run's log.txt.",
        )


def _unlike_problems(own: list[Run], theirs: list[Run]) -> Found:
    def removed(runs: list[Run]) -> set[float]:
        is_filtered = runs[0].variant.config.get("data.overlong") == "filter"
        return {run.overlong.get(f"{OVERLONG}eval", 0) * is_filtered for run in runs if run.ended}

    if own and theirs and len(counts := removed(own) | removed(theirs)) > 1:
        yield (
            "unlike_problems",
            f"data.overlong=filter took {min(counts):.0f} problems from one arm's evaluation and {max(counts):.0f} "
            "from the other's, so they were not scored on the same ones. Raise data.max_prompt_tokens.",
        )


def _collapse(runs: list[Run]) -> Found:
    criterion = runs[0].criterion
    metric = ACCURACY if ACCURACY in runs[0].metrics.columns else criterion.metric
    sign = -1 if metric == criterion.metric and criterion.goal == "min" else 1
    falls = []
    for run in runs:
        steps, values = run.metrics.points(metric)
        if len(values) > 2:
            # The deepest point among those that make the score, even if the run then recovers.
            depths = (np.maximum.accumulate(sign * values) - sign * values) * np.isin(steps, run.scored_steps)
            low = int(np.argmax(depths))
            peak = int(np.argmax(sign * values[: low + 1]))
            floor = 0.1 if values.min() >= 0 and values.max() <= 1 else 0  # A share near 0 is mostly noise.
            jitter = np.median(np.abs(np.diff(values))) if len(values) > 8 else 0  # About one std of the noise.
            if depths[low] > max(0.25 * abs(values[peak]), floor, 6 * jitter):
                falls.append((depths[low], run.seed, values[peak], steps[peak], values[low]))
    if falls:
        _, seed, best, step, last = max(falls, key=lambda each: each[0])
        yield (
            "collapse",
            f"{len(falls)} of {len(runs)} runs fell back after a peak: seed {seed} went from {best:.3f} at step {step} "
            f"to {last:.3f}. The score then depends on where training stops. Try a lower learning rate.",
        )


def _no_room(runs: list[Run]) -> Found:
    """In the baseline."""
    criterion = runs[0].criterion
    metric = ACCURACY if ACCURACY in runs[0].metrics.columns else criterion.metric
    is_criterion = metric == criterion.metric
    margin = (criterion.margin or 0) if is_criterion else 0
    ends = [(run.metrics.series(metric).get(0), run.score_of(metric)) for run in runs]
    score = mean_of(end for _, end in ends)
    if score is not None and "acc" in metric.lower() and 1 - max(margin, LEAST_HEADROOM) < score <= 1:
        yield (
            "ceiling",
            f"The baseline scores {score:.3f}, which leaves no room to help. Use harder data or fewer steps.",
        )
        return
    gains = np.array([end - start for start, end in ends if start is not None and end is not None])
    gains = -gains if is_criterion and criterion.goal == "min" else gains
    if len(gains) and gains.mean() <= max(margin, 2 * gains.std(ddof=len(gains) > 1) / np.sqrt(len(gains))):
        yield (
            "no_learning",
            f"The baseline gained only {gains.mean():+.3f} in {metric}, so an arm can match it by doing nothing. "
            "Train for longer, raise train.lr, or use easier data.",
        )


def _tokens(comparison: Comparison) -> Found:
    if not (equal := comparison.equal_tokens):
        return
    mend = "The costlier arm was never evaluated within the other's budget. Lower eval.every to compare them there."
    if equal.effect is not None:
        within = "" if equal.low is None else f" (95% interval {equal.low:+.3f} to {equal.high:+.3f})"
        mend = f"Up to {equal.tokens:,.0f} tokens each, the effect is {equal.effect:+.3f}{within}. "
        mend += "If sampling is your cost, go by that."
    yield "unequal_tokens", f"It generated {equal.ratio:.2f} times the tokens of {comparison.baseline}. {mend}"


def _step_size(own: list[Run], theirs: list[Run]) -> Found:
    variant, (size, usual) = own[0].variant, (over_steps(runs, "update/norm") for runs in (own, theirs))
    if size is None or not usual or any(each.key == "train.lr" for each in variant.differences):
        return
    if not 1 / UNLIKE_UPDATES < size / usual < UNLIKE_UPDATES and "train.lr" not in variant.tuned:
        yield (
            "step_size",
            f"Its updates moved the weights {size / usual:.2f} times as far as those of {theirs[0].variant.arm}, so "
            "another learning rate might do the same. Tune train.lr for each arm, with `tune`.",
        )


def _control(comparison: Comparison) -> Found:
    if comparison.role == "noise" and comparison.verdict in ("helps", "hurts"):
        yield "control", "The baseline differs from itself on other seeds. Distrust every verdict here, and add seeds."
    if comparison.role == "random_reward" and comparison.verdict in ("helps", "equivalent"):
        yield (
            "control",
            "A random reward does as well as the true one, so the gains do not come from it. Check the task.",
        )


def _mixed(runs: list[Run]) -> Found:
    seen: dict[str, set[str]] = {}
    latest = [run.provenance for run in runs if run.provenance and run.ended]
    for provenance in (*latest, *(earlier for each in latest for earlier in each.get("earlier", []))):
        for key, value in environment(provenance).items():
            seen.setdefault(key, set()).add(show(value))
    if unlike := [f"{key} ({', '.join(sorted(values))})" for key, values in seen.items() if len(values) > 1]:
        yield "mixed_environment", f"The compared runs differ in {'; '.join(unlike)}. Replace them with --rerun."
