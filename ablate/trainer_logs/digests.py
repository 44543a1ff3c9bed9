"""Reads many logs, in several processes if they are large, and keeps only what a comparison needs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ablate.trainer_logs.log import Log
from ablate.trainer_logs.names import SOURCE_NAMES, discards_responses, in_our_names
from ablate.trainer_logs.reading import read_logs

SECONDS_BEFORE_PROCESSES = 1  # About what it costs to start them.
MAX_PROCESSES = 8


@dataclass(frozen=True)
class Digest:
    log: Log
    """Its `series` has only the score."""
    steps: NDArray[np.int64]
    columns: dict[str, NDArray[np.float64]]
    """The score and the metrics under our names, at `steps`. NaN means that there is no value."""
    discards_responses: bool


def read_digests(paths: Sequence[Path], score: str) -> dict[Path, list[Digest]]:
    digests: list[list[Digest]] = []
    start = time.monotonic()
    while len(digests) < len(paths) and time.monotonic() - start < SECONDS_BEFORE_PROCESSES:
        digests.append(_digests(paths[len(digests)], score))
    if remaining := paths[len(digests) :]:
        import joblib  # It is slow to import, and every report needs this module.

        # Unlike multiprocessing, joblib neither forks a notebook nor runs the caller's script again.
        pool = joblib.Parallel(min(joblib.cpu_count(), MAX_PROCESSES, len(remaining)))
        digests += pool(joblib.delayed(_digests)(path, score) for path in remaining)
    return dict(zip(paths, digests, strict=True))


def _digests(path: Path, score: str) -> list[Digest]:
    return [_digest(log, score) for log in read_logs(path, (SOURCE_NAMES | {score}).__contains__)]


def _digest(log: Log, score: str) -> Digest:
    metrics = in_our_names(log)
    scores = {score: series} if (series := log.series.get(score) or metrics.get(score)) else {}
    metrics |= scores
    steps = np.array(sorted(set().union(*metrics.values())), dtype=np.int64)
    columns = {name: np.full(len(steps), np.nan) for name in metrics}
    for name, series in metrics.items():
        columns[name][np.searchsorted(steps, np.fromiter(series, np.int64))] = np.fromiter(series.values(), float)
    return Digest(replace(log, series=scores), steps, columns, discards_responses(log))
