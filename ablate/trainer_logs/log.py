"""One run's metrics, and how a log's rows add up to them when steps repeat."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ablate.errors import InputError, Origin

Series = dict[int, float]
Keep = Callable[[str], bool]
# In order of preference. W&B's `_step` counts calls to its logger, which for TRL is not the training step.
STEP_FIELDS = (
    *("global_step", "train/global_step", "eval/global_step", "step", "training/global_step", "trainer/global_step"),
    *("_step", "iteration", "iter"),
)
MAX_STEP, MAX_VALUE = 2**53, 1e100
LOG_FACTS = ("kind", "planned_steps", "last_step", "settings", "notes")
"""The fields of a `Log` that a sweep's run stores in trainer.json."""


class NoMetricsError(InputError):
    """The path is missing, half-written or has no metrics that we recognise. That may change while its trainer runs."""


@dataclass(frozen=True)
class Log:
    name: str
    """The path or, in a file of several runs, the run's name."""
    kind: str
    series: dict[str, Series]
    """The trainer's name for a metric, then the step, in rising order. All values are finite."""
    planned_steps: int | None = None
    last_step: int = 0
    ends_non_finite: frozenset[str] = frozenset()
    """The metrics whose last value is NaN or infinite."""
    settings: dict[str, str] = field(default_factory=dict)
    """The trainer's settings that the log shows and that change what a metric means."""
    notes: tuple[str, ...] = ()
    """What the user should know about how the log was read."""


class History:
    """Collects a run's rows in the order in which they were written."""

    def __init__(self, keep: Keep | None) -> None:
        self.keep: Keep = cache(keep) if keep else lambda _: True
        self.series: dict[str, Series] = {}
        self.rows = self.steps_back = self.damaged_lines = 0
        self.last_step = -1
        self.restarts: list[tuple[int, int]] = []

    def add(self, step: int, names: Sequence[str], values: Iterable[float]) -> None:
        """The caller has already applied `keep`."""
        self.rows += bool(names)
        if step <= self.last_step:
            self._revisit(step, names, values := list(values))
        self.last_step = max(step, self.last_step)
        series = self.series
        for name, value in zip(names, values, strict=True):
            try:
                series[name][step] = value
            except KeyError:
                series[name] = {step: value}

    def add_fields(self, step: int, fields: Mapping[str, Any]) -> None:
        """Add the numbers among `fields`."""
        names = [name for name in filter(self.keep, fields) if type(fields[name]) in (int, float)]
        self.add(step, names, [float(fields[name]) if abs(fields[name]) < MAX_VALUE else math.nan for name in names])

    def _revisit(self, step: int, names: Sequence[str], values: list[float]) -> None:
        """A new value for an old step means that training went back to a checkpoint, and the later steps are void."""
        is_changed = is_late = False
        for name, value in zip(names, values, strict=True):
            if series := self.series.get(name):
                is_changed |= step in series and series[step] != value and not math.isnan(value)
                is_late |= step not in series and step < next(reversed(series))
        self.steps_back += is_changed or is_late
        if is_changed and step < self.last_step:
            self.restarts.append((self.last_step, step))
            self.last_step = step
            for series in self.series.values():
                while series and next(reversed(series)) > step:
                    series.popitem()

    def log(self, name: str | Path, kind: str, notes: Sequence[str] = (), **fields: Any) -> Log:
        if self.steps_back > max(3, self.rows / 4):
            raise InputError(
                f"the step repeats or goes back {self.steps_back} times in {self.rows} rows, so this is not the log "
                "of one run. Give each run a file of its own, with its steps in order.",
                Origin(str(name)),
            )
        if self.restarts:
            jumps = ", ".join(f"from step {reached} to {resumed}" for reached, resumed in self.restarts[:5])
            notes = [*notes, f"Training went back {jumps}. The values that were logged later are used."]
        if self.damaged_lines:
            notes = [*notes, f"Lines that are cut off or broken by other output: {self.damaged_lines}."]
        ordered = {
            metric: dict(sorted(series.items())) if self.steps_back else series
            for metric, series in self.series.items()
            if series
        }
        return Log(
            str(name),
            kind,
            {metric: finite for metric, series in ordered.items() if (finite := _finite(series))},
            last_step=max(self.last_step, 0),
            ends_non_finite=frozenset(
                metric for metric, series in ordered.items() if not abs(next(reversed(series.values()))) < MAX_VALUE
            ),
            notes=tuple(notes),
            **fields,
        )


def as_step(value: object) -> int | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return int(value) if 0 <= value < MAX_STEP and value == int(value) else None


def _finite(series: Series) -> Series:
    if sum(map(abs, series.values())) < MAX_VALUE:
        return series
    return {step: value for step, value in series.items() if abs(value) < MAX_VALUE}
