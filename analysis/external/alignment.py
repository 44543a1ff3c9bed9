"""Scores another trainer's runs at the same steps, although they may differ in length or have been stopped."""

import math
from dataclasses import dataclass
from statistics import median_high

import numpy as np
from numpy.typing import NDArray

from ablate.analysis.collapses import fall_in
from ablate.analysis.external.mismatches import COMPLETE_FRACTION
from ablate.analysis.runs import Metrics, Rules, Run, Series
from ablate.errors import Origin
from ablate.records.manifest import Cell, Criterion, Variant
from ablate.records.run_folder import Outcome


@dataclass(frozen=True)
class ExternalRun:
    """One run's scores."""

    arm: str
    cell: Cell
    seed: int | str
    series: Series
    place: Origin
    finished: bool = True
    running: bool = False
    blew_up: bool = False
    """Whether its last score or gradient is NaN or infinite."""
    metrics: Metrics | None = None
    """The scores and the training metrics, if the source has more than scores."""


def aligned_runs(cell: dict[str, list[ExternalRun]], criterion: Criterion, rules: Rules, notes: list[str]) -> list[Run]:
    """Score all runs at the same steps if possible. Otherwise, training for longer would look like an effect."""
    results = [result for arm_results in cell.values() for result in arm_results]
    has_curves = any(len(result.series) > 1 for result in results)
    # People stop a run that has collapsed. Leaving it out would make its arm look better than it is.
    fallen = {id(result) for result in results if has_fallen(result, criterion.sign)}
    ends = {id(result): max(result.series, default=0) for result in results}
    median_end = median_high([end for key, end in ends.items() if end and key not in fallen] or [max(ends.values())])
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
            own_steps = steps[id(result)]
            metrics = (
                metrics_of(result.metrics.steps, result.metrics.columns, limit)
                if result.metrics
                else Metrics({step: {criterion.metric: result.series[step]} for step in own_steps})
            )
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
            "its first and last scores is carried forward to the end. If one is still training, compare again later."
        )
    return runs


def has_fallen(result: ExternalRun, sign: int) -> bool:
    """Whether the run ends in a collapse. One that is known to be running may only be in a dip."""
    if result.running or not result.series:
        return False
    return result.blew_up or bool(fall_in(dict(sorted(result.series.items())), [max(result.series)], sign))


def metrics_of(steps: NDArray[np.int64], columns: dict[str, NDArray[np.float64]], last_step: float) -> Metrics:
    """The values up to `last_step`. The arrays are shared, not copied."""
    metrics, count = Metrics({}), np.searchsorted(steps, last_step, side="right")
    metrics.steps, metrics.columns = steps[:count], {name: column[:count] for name, column in columns.items()}
    return metrics
