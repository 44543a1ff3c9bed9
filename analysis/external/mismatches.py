"""Traps for runs that another program trained, where nothing ensures that they are comparable or independent."""

from collections.abc import Iterator
from hashlib import sha256
from itertools import pairwise
from statistics import fmean

import numpy as np

from ablate.analysis.runs import Run, by_arm, pairs
from ablate.records.manifest import Trap

# A run is complete if it reached this fraction of the steps. Runs that log at time intervals end on different steps.
COMPLETE_FRACTION = 0.95
SEED_DEPENDENT = ("reward/raw", "policy/entropy", "response/length", "update/grad_norm")
MIN_DISTINCT_VALUES = 3  # Curves that are flatter than this, such as all zeros, are often equal by chance.
Messages = Iterator[tuple[str, str]]


def mismatch_traps(runs: list[Run], baseline: str, remedy: str = "Train both arms for the same steps.") -> list[Trap]:
    """All the traps of this module. `remedy` says what to do about arms that were scored at different steps."""
    traps = score_traps(runs, baseline, remedy)
    for side in (side for arms in by_arm(runs) for side in arms.values()):
        traps += _traps(side, _unequal_within(_scored(side))) + _traps(side, _same_curves(_scored(side)))
    for side, baseline_side in pairs(runs, baseline):
        traps += _traps(side, _same_as_baseline(_scored(side), _scored(baseline_side)))
    return traps


def score_traps(runs: list[Run], baseline: str, remedy: str) -> list[Trap]:
    """The traps that compare an arm's scores with its baseline's."""
    return [trap for pair in pairs(runs, baseline) for trap in _traps(pair[0], _between(*pair, remedy))]


def _traps(arm_runs: list[Run], messages: Messages) -> list[Trap]:
    variant = arm_runs[0].variant
    return [Trap(kind=kind, arm=variant.arm, cell=variant.cell, message=message) for kind, message in messages]


def _scored(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.score is not None]


def _between(arm_runs: list[Run], baseline_runs: list[Run], remedy: str) -> Messages:
    sides = [_scored(arm_runs), _scored(baseline_runs)]
    if not all(sides):
        return
    arm_step, baseline_step = (fmean(step for run in side for step in run.scored_steps) for side in sides)
    if min(arm_step, baseline_step) < COMPLETE_FRACTION * max(arm_step, baseline_step):
        yield (
            "unequal_steps",
            f"This arm was scored around step {arm_step:.0f}, but {baseline_runs[0].variant.arm} around step "
            f"{baseline_step:.0f}. {remedy}",
        )
    if behind := [run for side in (arm_runs, baseline_runs) for run in side if _was_behind(run, side)]:
        yield (
            "stopped_runs",
            f"Runs that are left out because they stopped early, while behind all the finished runs of their arm: "
            f"{len(behind)} ({behind[0].variant.arm}, seed {behind[0].seed}, for example). If they were stopped for "
            "that reason, the remaining runs flatter their arm.",
        )
    sizes = sorted(abs(run.score) for side in sides for run in side if run.score)
    if any(low <= 1 < high <= 100 and high > 20 * low for low, high in pairwise(sizes)):
        yield (
            "mixed_scales",
            "Some scores are at most 1 and others are much larger. Check whether percentages are mixed with fractions.",
        )


def _was_behind(run: Run, arm_runs: list[Run]) -> bool:
    """Whether an unfinished run's last score was worse than that of every finished run at the same step."""
    if run.ended:
        return False
    metric, sign = run.criterion.metric, run.criterion.sign
    steps, values = run.metrics.points(metric)
    finished = [other.metrics.points(metric) for other in arm_runs if other.outcome.status == "finished"]
    if len(steps) < 2 or not finished:
        return False
    return all(sign * values[-1] < sign * np.interp(steps[-1], *curve) for curve in finished)


def _unequal_within(runs: list[Run]) -> Messages:
    steps = {run.seed: fmean(run.scored_steps) for run in runs if run.outcome.status == "finished"}
    if steps and min(steps.values()) < COMPLETE_FRACTION * max(steps.values()):
        earliest, latest = min(steps, key=steps.__getitem__), max(steps, key=steps.__getitem__)
        yield (
            "unequal_steps",
            f"This arm's runs were scored at different steps: seed {earliest} around step {steps[earliest]:.0f}, and "
            f"seed {latest} around step {steps[latest]:.0f}. Their spread is then not only that of the seeds.",
        )


def _same_curves(runs: list[Run]) -> Messages:
    seeds: dict[bytes | None, list[str]] = {}
    for run in runs:
        seeds.setdefault(_fingerprint(run), []).append(str(run.seed))
    if copies := [group for fingerprint, group in seeds.items() if fingerprint and len(group) > 1]:
        yield (
            "identical_runs",
            f"The seeds {', '.join(copies[0])} have identical curves, so the trainer ignored the seed or one run was "
            "counted twice. The interval is too narrow, and the verdict cannot be trusted.",
        )


def _same_as_baseline(runs: list[Run], baseline_runs: list[Run]) -> Messages:
    fingerprints = set(filter(None, map(_fingerprint, baseline_runs)))
    if count := sum(_fingerprint(run) in fingerprints for run in runs):
        yield (
            "same_as_baseline",
            f"{count} of this arm's {len(runs)} runs have exactly the curves of a run of "
            f"{baseline_runs[0].variant.arm}. Either the change never acted, or the trainer did not receive it.",
        )


def _fingerprint(run: Run) -> bytes | None:
    """In single precision, which is what TensorBoard keeps of a run that another log has in full."""
    with np.errstate(over="ignore"):
        curves = [run.metrics.values(name).astype(np.float32) for name in (run.criterion.metric, *SEED_DEPENDENT)]
    if all(len(np.unique(curve)) < MIN_DISTINCT_VALUES for curve in curves):
        return None
    return sha256(np.concatenate(curves).tobytes()).digest()
