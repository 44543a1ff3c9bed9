"""Builds runs from other trainers' logs."""

from dataclasses import dataclass
from statistics import median_high

from ablate.analysis.external.alignment import ExternalRun, has_fallen, metrics_of
from ablate.analysis.external.external_runs import as_seed
from ablate.analysis.external.log_caveats import is_short, log_notes, log_traps
from ablate.errors import Origin
from ablate.records.manifest import Criterion, Trap
from ablate.trainer_logs.arms import seed_labels
from ablate.trainer_logs.digests import Digest
from ablate.trainer_logs.names import non_finite_ends


@dataclass(frozen=True)
class LoggedRuns:
    results: list[ExternalRun]
    notes: list[str]
    traps: list[Trap]


def from_logs(arms: dict[str, list[Digest]], criterion: Criterion, until: int | None) -> LoggedRuns:
    """`until` is the last step that counts."""
    logs = [digest.log for digests in arms.values() for digest in digests]
    notes, traps = log_notes(logs, criterion.metric), list(log_traps(arms, criterion, {}))
    if until is None and (short := [log for log in logs if is_short(log)]):
        results = _results(arms, criterion, None)
        until = _step_of_slowest_arm(results, {log.name for log in short}, criterion.sign)
        if until is not None:
            message = (
                f"{len(short)} of {len(logs)} runs have not reached their planned steps ({short[0].name} is at step "
                f"{short[0].last_step} of {short[0].planned_steps}), so all arms are compared up to step {until}. "
                "Looking again until a verdict appears raises the false positive rate above 5%."
            )
            traps.insert(0, Trap(kind="unfinished_runs", arm="", cell={}, message=message))
    return LoggedRuns(_results(arms, criterion, until), notes, traps)


def _results(arms: dict[str, list[Digest]], criterion: Criterion, until: int | None) -> list[ExternalRun]:
    metric, results = criterion.metric, []
    is_trained = any(step for digests in arms.values() for each in digests for step in each.log.series.get(metric, ()))
    for arm, digests in arms.items():
        for seed, digest in zip(_seeds([each.log.name for each in digests]), digests, strict=True):
            log = digest.log
            last_step = log.last_step if until is None else min(until, log.last_step)
            series = {step: score for step, score in log.series.get(metric, {}).items() if step <= last_step}
            non_finite = log.ends_non_finite if last_step == log.last_step else frozenset()
            score_blew_up, gradient_blew_up = non_finite_ends(non_finite, metric)
            results.append(
                ExternalRun(
                    arm,
                    {},
                    seed,
                    series,
                    Origin(log.name),
                    finished=not score_blew_up and (any(series) or not is_trained),
                    blew_up=score_blew_up or gradient_blew_up,
                    metrics=metrics_of(digest.steps, digest.columns, last_step),
                )
            )
    return results


def _seeds(names: list[str]) -> list[int | str]:
    """Tests look runs up by seed, so two runs must never share one, as `1` and `01` would."""
    choices: list[list[int | str]] = [list(map(as_seed, seed_labels(names))), list(names)]
    fallback: list[int | str] = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    return next((seeds for seeds in choices if len(set(seeds)) == len(names)), fallback)


def _step_of_slowest_arm(results: list[ExternalRun], short: set[str], sign: int) -> int | None:
    """Where to compare, if most of some arm's runs are short of their plan. A collapse does not move the comparison."""
    arms: dict[str, list[ExternalRun]] = {}
    for result in results:
        if any(result.series) and not (result.place.source in short and has_fallen(result, sign)):
            arms.setdefault(result.arm, []).append(result)
    return min(
        (
            median_high(max(run.series) for run in runs)
            for runs in arms.values()
            if 2 * sum(run.place.source in short for run in runs) > len(runs)
        ),
        default=None,
    )
