"""A run's training checkpoints on disk. A folder called `step-N` is always complete."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ablate.records import files, integrity

CHECKSUMS = "checksums.json"


class Checkpoints:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.partial = root / ".partial-step"
        """The folder in which the next checkpoint is written before it is renamed."""

    def complete(self) -> list[Path]:
        """The complete checkpoints, oldest first."""
        return sorted(self._root.glob("step-*"), key=step_of)

    @contextmanager
    def adding(self, step: int, keep: int) -> Iterator[None]:
        """The caller fills `partial` inside the block. Older checkpoints are deleted only once the new one is saved."""
        shutil.rmtree(self.partial, ignore_errors=True)
        self.partial.mkdir(parents=True)
        try:
            yield
            integrity.seal(self.partial, CHECKSUMS)
            files.publish(self.partial, self._root / f"step-{step}")
        finally:
            shutil.rmtree(self.partial, ignore_errors=True)  # On a full disk, this frees room to record the failure.
        self.prune(keep)

    def prune(self, keep: int) -> None:
        shutil.rmtree(self._root / ".trash", ignore_errors=True)
        for old in self.complete()[: -keep or None]:
            self.delete(old)

    def delete(self, checkpoint: Path) -> None:
        shutil.rmtree(trash := self._root / ".trash", ignore_errors=True)
        checkpoint.rename(trash)  # A half-deleted checkpoint must not look complete.
        shutil.rmtree(trash, ignore_errors=True)


def damage_in(checkpoint: Path) -> str | None:
    if (damage := integrity.damage_in(checkpoint, CHECKSUMS)) or (checkpoint / CHECKSUMS).is_file():
        return damage
    try:
        position = files.read_json(checkpoint / "position.json") or {}
    except files.DamagedError:
        position = {}
    if position.get("step") != step_of(checkpoint):
        return "position.json cannot be read"
    return integrity.missing_steps(checkpoint / "metrics.jsonl", step_of(checkpoint))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))
