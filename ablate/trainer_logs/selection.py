"""Reads the logs that a comparison's arms name, and says which metrics they have if the score is not one of them."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from ablate.errors import InputError
from ablate.trainer_logs.arms import Globs, matching_names, matching_paths
from ablate.trainer_logs.digests import Digest, read_digests
from ablate.trainer_logs.names import likely_scores
from ablate.trainer_logs.reading import read_logs

LOGS_LISTED_PER_ARM = 2
MAX_LISTED = 20


def read_arms(arms: Globs, file: Path | None, score: str | None) -> dict[str, list[Digest]]:
    """The globs match paths or, if there is a `file`, the names of the runs in it."""
    _check_names(arms)
    paths = {arm: [file] for arm in arms} if file else matching_paths(arms)
    if not score:
        sample = dict.fromkeys(path for each in paths.values() for path in each[:LOGS_LISTED_PER_ARM])
        raise InputError(f"name the metric to compare with --score. {_listing(_metric_names(sample))}")
    by_path = read_digests(list(dict.fromkeys(path for each in paths.values() for path in each)), score)
    if file:
        by_name = {digest.log.name: digest for digest in by_path[file]}
        names = matching_names(arms, list(by_name), file)
        digests = {arm: [by_name[name] for name in names[arm]] for arm in arms}
    else:
        digests = {arm: [digest for path in paths[arm] for digest in by_path[path]] for arm in arms}
    for arm in arms:
        if not any(digest.log.series for digest in digests[arm]):
            metrics = _metric_names(paths[arm][:LOGS_LISTED_PER_ARM], {each.log.name for each in digests[arm]})
            guess = "".join(f"Did you mean {name!r}? " for name in get_close_matches(score, metrics, n=1))
            raise InputError(f"no log of {arm} has a value for {score!r}. {guess}{_listing(metrics)}")
    return digests


def _check_names(arms: Globs) -> None:
    spellings: dict[str, str] = {}
    for arm, patterns in arms.items():
        if not arm.strip() or not patterns or not all(patterns):
            raise InputError(f"the arm {arm!r} needs both a name and a glob, as in grpo='logs/grpo-*'.")
        if (first := spellings.setdefault(arm.strip().casefold(), arm)) != arm:
            raise InputError(f"{first!r} and {arm!r} are nearly the same name. Use one spelling, or another name.")


def _metric_names(paths: Iterable[Path], runs: set[str] | None = None) -> list[str]:
    logs = (log for path in paths for log in read_logs(path) if runs is None or log.name in runs)
    return sorted({name for log in logs for name in log.series})


def _listing(metrics: list[str]) -> str:
    if not metrics:
        return "The logs have no metrics yet."
    likely = likely_scores(metrics)
    shown = (likely or metrics)[:MAX_LISTED]
    heading = "The likely scores are:" if likely else "The logs' metrics are:"
    rest = [f"The logs have {len(metrics) - len(shown)} other metrics."] * (len(metrics) > len(shown))
    return "\n".join([heading, *(f"  {name}" for name in shown), *rest])
