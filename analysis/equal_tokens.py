"""Compares two arms at an equal number of generated tokens."""

from statistics import fmean

import numpy as np

from ablate.analysis.contrasts import difference
from ablate.analysis.runs import Run, mean_of
from ablate.records.manifest import Record

TOKEN_RATIO_THRESHOLD = 1.2


class EqualTokens(Record):
    ratio: float
    tokens: float
    effect: float | None
    low: float | None
    high: float | None
    p: float | None


def at_equal_tokens(arm: list[Run], baseline: list[Run]) -> EqualTokens | None:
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
