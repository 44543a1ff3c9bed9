"""Scores another trainer's runs at the same steps, although they may differ in length or have been stopped."""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median_high

import numpy as np

from ablate.analysis.collapses import fall_in
from ablate.analysis.runs import Metrics, Rules, Run, Series, pairs
from ablate.errors import Origin
from ablate.records.manifest import Cell, Criterion, Trap, Variant
from ablate.records.run_folder import Outcome

# A run is complete if it reached this fraction of the steps. Runs that log at time intervals end on different steps.
COMPLETE_FRACTION = 0.95


@dataclass(frozen=True)
class ExternalRun:
    """One run's scores."""

    arm: str
    cell: Cell
    seed: int | str
    series: Series
    place: Origin
    finished: bool = True


def aligned_runs(cell: dict[str, list[ExternalRun]], criterion: Criterion, rules: Rules, notes: list[str]) -> list[Run]:
    """Score all runs at the same steps if possible. Otherwise, training for longer would look like an effect."""
    results = [result for arm_results in cell.values() for result in arm_results]
    has_curves = any(len(result.series) > 1 for result in results)
    # People stop a run that has collapsed. Leaving it out would make its arm look better than it is.
    fallen = {
        id(result)
        for result in results
        if result.series and fall_in(dict(sorted(result.series.items())), [max(result.series)], criterion.sign)
    }
    ends = {id(result): max(result.series, default=0) for result in results}
    median_end = median_high([end for key, end in ends.items() if key not in fallen] or [max(ends.values())])
    stopped = {
        id(result)
        for result in results
        if id(result) in fallen and (not result.finished or ends[id(result)] < COMPLETE_FRACTION * median_end)
    }
    limit = median_end / COMPLETE_FRACTION if has_curves else math.inf
    if longer_runs := sum(ends[id(result)] > limit for result in results):
        notes.append(
            f"{longer_runs} runs continued past step {median_end}, where the median run ended, and are scored there."
        )
    steps = {id(result): [step for step in sorted(result.series) if step <= limit] for result in results}
    arm_ends = {
        arm: max(
            (max(steps[id(each)], default=0) for each in arm_results if id(each) not in stopped), default=median_end
        )
        for arm, arm_results in cell.items()
    }

    def is_complete(result: ExternalRun) -> bool:
        run_steps = steps[id(result)]
        if not run_steps or not result.finished or id(result) in stopped:
            return False
        return not has_curves or run_steps[-1] >= COMPLETE_FRACTION * arm_ends[result.arm]

    complete_steps = [set(steps[id(result)]) for result in results if is_complete(result)]
    shared_steps = sorted(set.intersection(*complete_steps)) if complete_steps else []
    shared_steps = (
        shared_steps if shared_steps and shared_steps[-1] >= COMPLETE_FRACTION * max(arm_ends.values()) else []
    )
    runs = []
    for arm, arm_results in cell.items():
        fields = {"arm": arm, "cell": arm_results[0].cell, "run_ids": [str(result.place) for result in arm_results]}
        variant = Variant.model_validate(
            fields | {"config": {}, "differences": [], "evaluation_steps": [0, arm_ends[arm]]}
        )
        for result in arm_results:
            reason = f"The run did not finish: it reached step {max(result.series, default=0)} of {arm_ends[arm]}."
            outcome = Outcome("finished") if is_complete(result) else Outcome("pending", reason)
            metrics = Metrics({step: {criterion.metric: result.series[step]} for step in steps[id(result)]})
            own_steps = steps[id(result)]
            if id(result) in stopped:
                outcome = Outcome("diverged", f"The run collapsed, and was stopped at step {ends[id(result)]}.")
                own_steps = sorted({*own_steps, arm_ends[arm]})
            schedule = [0, *([step for step in shared_steps or own_steps if step] or [0])]
            runs.append(
                Run(str(result.place), variant, result.seed, outcome, metrics, criterion, schedule, rules=rules)
            )
    if stopped:
        notes.append(
            f"Runs that collapsed and have no later scores: {len(stopped)}. Each counts as diverged, so the worse of "
            "its first and last scores is carried forward to the end."
        )
    return runs


def mismatch_traps(runs: list[Run], baseline: str) -> list[Trap]:
    traps = []
    for arm_runs, baseline_runs in pairs(runs, baseline):
        sides = [[run for run in side if run.score is not None] for side in (arm_runs, baseline_runs)]
        if not all(sides):
            continue
        messages = {}
        arm_step, baseline_step = (fmean(step for run in side for step in run.scored_steps) for side in sides)
        if min(arm_step, baseline_step) < COMPLETE_FRACTION * max(arm_step, baseline_step):
            messages["unequal_steps"] = (
                f"This arm was scored around step {arm_step:.0f}, but {baseline} around step {baseline_step:.0f}. "
                "Keep only the rows for steps that both arms have."
            )
        if behind := [run for side in (arm_runs, baseline_runs) for run in side if _was_behind(run, side)]:
            messages["stopped_runs"] = (
                f"{len(behind)} runs are left out because they stopped early, and each was behind all the finished "
                f"runs of its arm ({behind[0].variant.arm}, seed {behind[0].seed}, for example). If they were "
                "stopped for that reason, the remaining runs flatter their arm."
            )
        sizes = sorted(abs(run.score) for side in sides for run in side if run.score)
        if any(low <= 1 < high <= 100 and high > 20 * low for low, high in pairwise(sizes)):
            messages["mixed_scales"] = (
                "Some scores are at most 1 and others are much larger. "
                "Check whether percentages are mixed with fractions."
            )
        traps += [
            Trap(kind=kind, arm=arm_runs[0].variant.arm, cell=arm_runs[0].variant.cell, message=messages[kind])
            for kind in messages
        ]
    return traps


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
