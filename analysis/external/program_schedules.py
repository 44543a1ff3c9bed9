"""Works out from its log at which steps a user's program is scored, and whether it diverged.

This is done when runs are read, because it depends on the metric and on where the other runs ended.
"""

from dataclasses import replace

from ablate.analysis.external.mismatches import COMPLETE_FRACTION
from ablate.analysis.runs import Run
from ablate.records.run_folder import Outcome
from ablate.trainer_logs.names import non_finite_ends


def as_logged(runs: list[Run]) -> list[Run]:
    longest: dict[tuple[str, str | None], list[int]] = {}  # By cell and arm, and by cell alone.
    for run in runs:
        if run.ended and not run.trainer.get("exit") and not any(_blow_ups(run)):
            for arm in (run.variant.arm, None):
                key = repr(run.variant.cell), arm
                longest[key] = max(longest.get(key, [0]), _steps(run), key=max)

    def reference(run: Run) -> list[int]:
        cell = repr(run.variant.cell)
        return longest.get((cell, run.variant.arm)) or longest.get((cell, None), [0])

    return [_completed(run, reference(run)) for run in runs]


def _steps(run: Run) -> list[int]:
    return sorted({0, *run.metrics.series(run.criterion.metric)})


def _blow_ups(run: Run) -> tuple[bool, bool]:
    return non_finite_ends(run.trainer.get("ends_non_finite", ()), run.criterion.metric)


def _completed(run: Run, reference: list[int]) -> Run:
    """`reference` has the evaluation steps of a run like this one that stayed finite."""
    facts = run.trainer
    steps, planned, last_step = _steps(run), facts.get("planned_steps") or 0, facts.get("last_step", 0)
    if not run.ended:  # A search follows it, and needs to know how far it has come.
        return replace(run, schedule=_continued(steps, planned) if planned and len(steps) > 1 else [0])
    score_blew_up, gradient_blew_up = _blow_ups(run)
    stopped_early = last_step < COMPLETE_FRACTION * (planned or reference[-1])
    if not (
        facts.get("exit") or score_blew_up or (gradient_blew_up and stopped_early) or (run.collapsed and not facts)
    ):
        return replace(run, outcome=Outcome("finished"), schedule=steps)
    if reference[-1] > steps[-1]:
        schedule = [*steps, *(step for step in reference if step > steps[-1])]
    else:  # With no idea of its length, no score from before it blew up may count.
        schedule = _continued(steps, planned or max(last_step, steps[-1] + run.criterion.score_last * _interval(steps)))
    reason = run.outcome.reason if facts.get("exit") else "Its last score or gradient is NaN or infinite."
    return replace(run, outcome=Outcome("diverged", reason), schedule=schedule)


def _interval(steps: list[int]) -> int:
    return steps[-1] - steps[-2] if len(steps) > 1 else 1


def _continued(steps: list[int], end: int) -> list[int]:
    """The steps, and those that would have followed at the same interval."""
    interval = _interval(steps) if len(steps) > 1 else max(end, 1)
    return sorted({*steps, *range(steps[-1], end, interval), max(end, steps[-1])})
