"""The update shifts that screens have measured. Screens are stored like runs, in a store of their own."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

from ablate.records.manifest import Record
from ablate.records.run_folder import RESULTS, RunFolder, stored_ids

SCREENS = "screens"


class Shift(Record):
    """One line of shifts.jsonl: one arm at one point of the baseline's training."""

    key: str
    step: int
    shift: float | None
    """The distance between the arm's update and the baseline's, divided by the length of the baseline's."""
    other_rollout: float | None
    """The same distance for the baseline on another rollout."""
    own_rollout: bool = False
    """Whether the arm trained on other responses than the baseline, so that its shift includes sampling noise."""
    note: str = ""


def shifts_in(folder: RunFolder) -> list[Shift]:
    return [Shift.model_validate(row) for row in folder.rows("shifts")]


def stored_shifts(out: Path) -> dict[str, list[Shift]]:
    """For each key, one shift per step that any screen has measured."""
    by_key: dict[str, dict[int, Shift]] = defaultdict(dict)
    for folder in (RunFolder(out / SCREENS, screen_id) for screen_id in sorted(stored_ids(out / SCREENS))):
        for shift in shifts_in(folder) if folder.outcome().status in RESULTS else ():
            by_key[shift.key].setdefault(shift.step, shift)
    return {key: [by_step[step] for step in sorted(by_step)] for key, by_step in by_key.items()}


class UpdateShift(Record):
    """Means over the points at which a screen measured it."""

    shift: float
    other_rollout: float
    steps: list[int]
    own_rollout: bool


def mean_shift(shifts: list[Shift]) -> UpdateShift | None:
    if not (measured := [each for each in shifts if each.shift is not None and each.other_rollout is not None]):
        return None
    return UpdateShift(
        shift=fmean(each.shift or 0 for each in measured),
        other_rollout=fmean(each.other_rollout or 0 for each in measured),
        steps=[each.step for each in measured],
        own_rollout=any(each.own_rollout for each in measured),
    )
