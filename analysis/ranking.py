"""A screen's result: the arms of each cell, ranked by their update shifts."""

from dataclasses import dataclass
from typing import Any

from ablate.records.manifest import Cell, Manifest
from ablate.records.screens import Shift, UpdateShift, mean_shift


@dataclass(frozen=True)
class Ranked:
    arm: str
    cell: Cell
    points: list[Shift]
    mean: UpdateShift | None
    note: str

    @classmethod
    def of(cls, arm: str, cell: Cell, points: list[Shift]) -> "Ranked":
        mean = mean_shift(points)
        notes = ["It changes sampling, so it has no shared rollout."] * bool(mean and mean.own_rollout)
        return cls(arm, cell, points, mean, " ".join(dict.fromkeys([*notes, *(x.note for x in points if x.note)])))


@dataclass(frozen=True)
class Ranking:
    manifest: Manifest
    arms: list[Ranked]
    notes: list[str]
    sweep: str = ""
    """The text of a sweep file that tests the top arms."""

    def in_order(self) -> list[Ranked]:
        """Within a cell, arms with a rollout of their own come after the rest: their shift is mostly sampling noise."""
        cells = [repr(each.cell) for each in self.arms]
        return sorted(
            self.arms,
            key=lambda each: (
                cells.index(repr(each.cell)),
                (each.mean.own_rollout, -each.mean.shift) if each.mean else (2, 0),
            ),
        )

    def top(self, count: int) -> list[str]:
        """The arms with the largest shift in any cell. Controls are left out, and so is an arm with no shift."""
        controls = {variant.arm for variant in self.manifest.variants if variant.role != "arm"}
        moved = [(x.mean, x.arm) for x in self.arms if x.mean and x.mean.shift and x.arm not in controls]
        moved.sort(key=lambda pair: (pair[0].own_rollout, -pair[0].shift))
        return list(dict.fromkeys(arm for _, arm in moved))[:count]

    def summary(self) -> dict[str, Any]:
        """The content of screen.json."""
        ranked = self.in_order()
        return {
            "name": self.manifest.name,
            "arms": [
                {"arm": each.arm, "cell": each.cell, **point.model_dump(exclude={"key"})}
                for each in ranked
                for point in each.points
            ],
            "ranking": [{"arm": x.arm, "cell": x.cell, **x.mean.model_dump()} for x in ranked if x.mean],
            "not_measured": [{"arm": x.arm, "cell": x.cell, "reason": x.note} for x in ranked if not x.mean],
            "notes": self.notes,
            "sweep": self.sweep,
        }
