"""A run's training checkpoints on disk. A folder called `step-N` is always complete."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ablate.records import files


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
            files.publish(self.partial, self._root / f"step-{step}")
        finally:
            shutil.rmtree(self.partial, ignore_errors=True)  # On a full disk, this frees room to record the failure.
        self.prune(keep)

    def prune(self, keep: int) -> None:
        trash = self._root / ".trash"
        for old in self.complete()[: -keep or None]:
            shutil.rmtree(trash, ignore_errors=True)
            old.rename(trash)  # A half-deleted checkpoint must not look complete.
        shutil.rmtree(trash, ignore_errors=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))
