"""Finds out what kind of log a file or a folder is."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from ablate.errors import InputError, Origin
from ablate.trainer_logs import trl
from ablate.trainer_logs.csv_exports import read_csv
from ablate.trainer_logs.event_files import is_event_file, read_events
from ablate.trainer_logs.json_lines import read_json_lines
from ablate.trainer_logs.log import Keep, Log, NoMetricsError, Series
from ablate.trainer_logs.streams import open_log
from ablate.trainer_logs.verl_console import read_console

KINDS = (
    "ablate reads verl's console output and file logger, TRL's trainer_state.json, output folder and console output, "
    "JSON lines with a step, TensorBoard's event files, and W&B's CSV exports."
)
COMPRESSED = (".gz", ".zip", ".zst", ".bz2", ".xz", ".tar", ".tgz")
# What to read in a folder. A trainer often writes the same metrics in several ways, so the first that has any is used.
SUFFIXES = ((".jsonl", ".ndjson"), (".log", ".out", ".txt"), (".csv", ".tsv"))
HEAD = 2**16


def read_logs(path: str | os.PathLike[str], keep: Keep | None = None) -> list[Log]:
    """Read a file or a run's folder. Only a CSV file can hold several runs. `keep` selects metrics by name."""
    path = Path(path)
    try:
        return [replace(_read_folder(path, keep), name=str(path))] if os.path.isdir(path) else _read_file(path, keep)
    except OSError as error:
        error_type = NoMetricsError if isinstance(error, FileNotFoundError) else InputError
        raise error_type(f"cannot read {error.filename or path}: {error.strerror}.") from None


def _read_file(path: Path, keep: Keep | None) -> list[Log]:
    if path.suffix.lower() in COMPRESSED:
        raise InputError(f"{path} is compressed. Decompress it first.")
    if is_event_file(path):
        return [read_events([path], path, keep)]
    with open_log(path) as file:
        head = file.read(HEAD)
    if path.suffix.lower() in (".csv", ".tsv"):
        return read_csv(path, keep)
    is_json = head.lstrip().startswith('{"') or path.suffix.lower() in (".jsonl", ".ndjson")
    if path.name == trl.STATE or (head.lstrip().startswith("{") and '"log_history":' in head):
        return [trl.read_state(path, keep)]
    readers: list[Callable[[Path, Keep | None], Log | None]] = [read_console, trl.read_printed]
    for read in [read_json_lines, *readers] if is_json else [*readers, read_json_lines]:
        if log := read(path, keep):
            return [log]
    if "\0" in head:
        raise NoMetricsError(f"this file is binary or UTF-16. Save a log as UTF-8. {KINDS}", Origin(str(path)))
    raise NoMetricsError(f"this is an unknown kind of log, or it has no metrics yet. {KINDS}", Origin(str(path)))


def _read_folder(folder: Path, keep: Keep | None) -> Log:
    if log := trl.read_latest_state(folder, keep):
        return log
    writers: dict[Path, list[Path]] = {}
    for path in sorted(filter(is_event_file, folder.rglob("*tfevents*")), key=natural_order):
        writers.setdefault(path.parent, []).append(path)
    parts = [read_events(paths, parent, keep) for parent, paths in writers.items()]
    for suffixes in SUFFIXES:
        if any(part.last_step for part in parts):
            break
        for path in sorted(folder.iterdir(), key=natural_order):
            if path.suffix.lower() in suffixes and path.is_file():
                with suppress(NoMetricsError):
                    parts += _read_file(path, keep)
    if not parts:
        raise NoMetricsError(
            f"this folder has no log with metrics. If each folder in it is a run, use {folder / '*'}. {KINDS}",
            Origin(str(folder)),
        )
    return _joined([part for part in parts if part.series] or parts[:1], folder)


def _joined(parts: list[Log], folder: Path) -> Log:
    """The parts of a resumed run start at different steps, and each replaces what the one before logged from there."""
    if len(parts) == 1:
        return parts[0]
    parts = sorted(parts, key=_first_trained_step)
    series: dict[str, Series] = dict(parts[0].series)
    for earlier, later in pairwise(parts):
        if (start := _first_trained_step(later)) == _first_trained_step(earlier):
            raise InputError(
                f"{earlier.name} and {later.name} both start at step {start}, so they are not parts of one run. "
                "Use a glob that matches each run's own file or folder.",
                Origin(str(folder)),
            )
        for metric in series | later.series:
            before = {step: value for step, value in series.get(metric, {}).items() if step < start}
            series[metric] = dict(sorted((before | later.series.get(metric, {})).items()))
    notes = [f"It is read as one run that was resumed, from {len(parts)} logs."]
    notes += [note for part in parts for note in part.notes]
    return replace(parts[-1], series={name: each for name, each in series.items() if each}, notes=tuple(notes))


def _first_trained_step(log: Log) -> int:
    """The first step after 0, at which a run may or may not be evaluated."""
    return min((step for series in log.series.values() for step in series if step), default=0)


def natural_order(path: Path | str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]
