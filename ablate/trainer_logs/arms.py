"""Turns each arm's globs into its runs' logs, and finds the seeds in their names."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ablate.errors import InputError
from ablate.trainer_logs.reading import natural_order

Globs = Mapping[str, Sequence[str]]
SEED = re.compile(r"seed[-_= ]?(\d{1,18})", re.IGNORECASE)
WORD = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)


def matching_paths(arms: Globs) -> dict[str, list[Path]]:
    """A run that counted twice would make the interval too narrow, so no file may be reached in two ways."""
    paths = {
        arm: list(dict.fromkeys(path for pattern in patterns for path in _paths(arm, pattern)))
        for arm, patterns in arms.items()
    }
    owners: dict[Path, tuple[str, Path]] = {}
    for arm, arm_paths in paths.items():
        for path in arm_paths:
            if (owner := owners.setdefault(path.resolve(), (arm, path))) != (arm, path):
                raise _matched_twice(*owner, arm, path)
    for resolved, (arm, path) in owners.items():
        if folder := next(filter(owners.__contains__, resolved.parents), None):
            raise InputError(
                f"{path} (in {arm}) is inside {owners[folder][1]} (in {owners[folder][0]}), which is already a run. "
                "Match each run once."
            )
    return paths


def matching_names(arms: Globs, names: Sequence[str], file: Path) -> dict[str, list[str]]:
    """For a file that holds several runs."""
    owners: dict[str, str] = {}
    for arm, pattern in ((label, each) for label in arms for each in arms[label]):
        matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise InputError(f"{arm}={pattern} matches no run in {file}. Its runs are: {', '.join(names[:30])}.")
        for name in matches:
            if owners.setdefault(name, arm) != arm:
                raise _matched_twice(owners[name], name, arm, name)
    return {arm: sorted((name for name in owners if owners[name] == arm), key=natural_order) for arm in arms}


def stated_seed(name: str) -> str | None:
    seeds = SEED.findall(name)
    return str(int(seeds[-1])) if seeds else None


def seed_labels(names: Sequence[str]) -> list[str]:
    """For each of an arm's runs, the number after `seed` in its name, or else the part of the name that varies."""
    seeds = [seed for name in names if (seed := stated_seed(name))]
    if len(set(seeds)) == len(names):
        return seeds
    words = [WORD.findall(name) for name in names]
    start = _shared_start(words)
    end = _shared_start([each[start:][::-1] for each in words])
    labels = ["".join(each[start : len(each) - end]) for each in words]
    return labels if all(labels) else list(names)


def _shared_start(words: list[list[str]]) -> int:
    differing = (index for index, column in enumerate(zip(*words, strict=False)) if len(set(column)) > 1)
    return next(differing, min(map(len, words)))


def _paths(arm: str, pattern: str) -> list[Path]:
    expanded = os.path.expanduser(pattern)
    # Path.glob cannot take an absolute pattern.
    matches = [expanded] if os.path.exists(expanded) else glob.glob(expanded, recursive=True)  # noqa: PTH207
    if not matches:
        raise InputError(f"{arm}={pattern} matches no file or folder{f' in {Path.cwd()}' * (expanded[:1] != '/')}.")
    return [Path(match) for match in sorted(matches, key=natural_order)]


def _matched_twice(first_arm: str, first: Path | str, arm: str, second: Path | str) -> InputError:
    subject = str(first) if first == second else f"{first}, which is also {second},"
    if first_arm == arm:
        return InputError(f"{subject} is in {arm} twice. Match each run once.")
    advice = "Make the globs narrower, so that each run is in one arm."
    if isinstance(first, Path) and first.suffix.lower() == ".csv":
        advice = f"If it holds both arms' runs, pass it first and match their names: {first} {arm}='{arm}*' ..."
    return InputError(f"{subject} is in both {first_arm} and {arm}. {advice}")
