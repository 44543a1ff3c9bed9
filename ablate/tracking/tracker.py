"""What a tracker must do to hold a copy of a sweep, and how each run's copy is brought up to date."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Literal

from ablate.digests import short_hash
from ablate.records.manifest import Variant, cell_label, flatten, run_label
from ablate.records.run_folder import RunFolder, Status

Row = dict[str, Any]
"""One line of metrics.jsonl."""
MAX_BATCH_VALUES = 998  # MLflow takes 1,000 items in one request, and two tags record the progress.


@dataclass(frozen=True)
class Run:
    """One attempt at a run, as its folder was when it was read."""

    folder: RunFolder
    variant: Variant
    seed: int
    provenance: dict[str, Any]
    status: Status | Literal["running"]
    reason: str

    @staticmethod
    def read(folder: RunFolder, variant: Variant, seed: int) -> "Run | None":
        """Return None if the run has not started, or if its result does not count."""
        provenance = folder.read("provenance")
        # Read in this order, so that a run that ends meanwhile is not marked as killed or closed without its last
        # steps.
        is_running, outcome = folder.is_running(), folder.outcome()
        if provenance is None or folder.is_superseded() or folder.void_reason():
            return None
        is_training = is_running and outcome.status == "pending"
        return Run(folder, variant, seed, provenance, "running" if is_training else outcome.status, outcome.reason)

    @property
    def id(self) -> str:
        return self.folder.path.name

    @property
    def label(self) -> str:
        return run_label(self.variant, self.seed)

    @property
    def key(self) -> str:
        """Identifies the copy. Arms that share a run each have a copy of it."""
        return f"{self.provenance['attempt']}:{hashlib.sha256(self.label.encode()).hexdigest()[:16]}"

    @property
    def parameters(self) -> dict[str, Any]:
        return {**self.variant.config, "seed": self.seed}

    @property
    def context(self) -> dict[str, Any]:
        """The run's place in the sweep, and what it ran on."""
        environment = {part: self.provenance.get(part) or {} for part in ("git", "versions", "hardware")}
        place = {"ablate.run_id": self.id, "arm": self.variant.arm, "cell": cell_label(self.variant.cell)}
        return place | {"seed": self.seed} | flatten({"cell": self.variant.cell, **environment})

    @cached_property
    def rows(self) -> list[Row]:
        """A user's own trainer may still add to its last step, so that row waits."""
        rows = self.folder.rows("metrics")
        return rows[:-1] if self.status == "running" and self.variant.is_command else rows

    @cached_property
    def metric_names(self) -> list[tuple[str, ...]]:
        """The different sets of names that the rows have, in order of first appearance."""
        return list(dict.fromkeys(tuple(row["metrics"]) for row in self.rows))


@dataclass(frozen=True)
class Copied:
    """How much of a run a tracker holds."""

    status: str = "running"
    rows: int = 0
    digest: str = ""
    """Of the rows that were copied. It is kept only for runs whose rows can change."""


class BusyError(Exception):
    """Another command is copying this run."""


class Tracker(ABC):
    """Any method may raise an error. The next pass then carries on from what `copied` returns."""

    name: str

    def __init__(self, out: Path, sweep: str) -> None:
        self.out, self.sweep = out, sweep

    @abstractmethod
    def copied(self, run: Run) -> Copied | None:
        """Return None if there is no copy that can be continued."""

    @abstractmethod
    def start(self, run: Run) -> None:
        """Begin an empty copy with the status `running`. It replaces any earlier copy of the run."""

    @abstractmethod
    def add_rows(self, run: Run, rows: list[Row], copied: Copied) -> None:
        """`copied` describes the copy once it has these rows."""

    @abstractmethod
    def set_status(self, run: Run) -> None: ...

    def connect(self) -> None:  # noqa: B027 (This and the next two are optional.)
        """Called before the first pass, and again whenever what the tracker remembers may be out of date."""

    def add_report(self) -> None:  # noqa: B027
        pass

    def close(self) -> None:  # noqa: B027
        pass


def update_copy(tracker: Tracker, run: Run) -> None:
    copied, has_ended = tracker.copied(run), run.status != "running"
    if copied and has_ended and copied.status == run.status:
        return
    rows = run.rows
    if run.folder.read("provenance") != run.provenance:
        return  # The run was restarted while we were reading it.
    rows_can_change = run.variant.is_command  # Its metrics are read from its log again and again.
    # Trackers cannot take values back. If copied rows have changed, the run is copied afresh, once, when it ends.
    if copied is None or (has_ended and rows_can_change and copied.digest != _digest("", rows[: copied.rows])):
        tracker.start(run)
        copied = tracker.copied(run) or Copied()
    batch_size = max(1, MAX_BATCH_VALUES // max([1, *(len(row["metrics"]) for row in rows)]))
    while batch := rows[copied.rows : copied.rows + batch_size]:
        digest = _digest(copied.digest, batch) if rows_can_change else ""
        copied = replace(copied, rows=copied.rows + len(batch), digest=digest)
        tracker.add_rows(run, batch, copied)
    if copied.status != run.status:
        tracker.set_status(run)


def _digest(earlier: str, rows: list[Row]) -> str:
    return reduce(lambda digest, row: short_hash([digest, row["step"], row["metrics"]]), rows, earlier)
