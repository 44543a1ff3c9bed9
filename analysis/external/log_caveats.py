"""Notes and traps on what other trainers' logs leave uncertain."""

from collections import Counter
from collections.abc import Iterator

from ablate.analysis.external.mismatches import COMPLETE_FRACTION
from ablate.records.manifest import Cell, Criterion, Trap
from ablate.trainer_logs.arms import stated_seed
from ablate.trainer_logs.digests import Digest
from ablate.trainer_logs.log import Log

MAX_NAMED = 3


def is_short(log: Log) -> bool:
    return log.last_step < COMPLETE_FRACTION * (log.planned_steps or 0)


def log_notes(logs: list[Log], metric: str) -> list[str]:
    kinds = Counter(log.kind for log in logs)
    notes = [f"Read as {', and '.join(f'{kind} ({count})' for kind, count in kinds.items())}."]
    names_by_note: dict[str, list[str]] = {}
    for log in logs:
        own = [*log.notes, *[f"It has no {metric}, so it is left out."] * (metric not in log.series)]
        if (mode := log.settings.get("loss_agg_mode", "token-mean")) != "token-mean":
            own.append(f"With loss_agg_mode={mode}, verl's entropy and KL are not means over tokens, and are left out.")
        for note in own:
            names_by_note.setdefault(note, []).append(log.name)
    for note, names in names_by_note.items():
        notes.append(
            f"{', '.join(names) if len(names) <= MAX_NAMED else f'{names[0]} and {len(names) - 1} more'}: {note}"
        )
    return notes


def log_traps(arms: dict[str, list[Digest]], criterion: Criterion, cell: Cell) -> Iterator[Trap]:
    def trap(kind: str, arm: str, message: str) -> Trap:
        return Trap(kind=kind, arm=arm, cell=cell, message=message)

    if criterion.goal == "max" and "loss" in criterion.metric.lower():
        yield trap("wrong_goal", "", f"Higher {criterion.metric} counts as better. If lower is, set the goal to min.")
    if len({each.log.settings.get("epochs_per_line") for digests in arms.values() for each in digests}) > 1:
        message = (
            "TRL's printed lines have no step, and these logs do not all print at the same interval, so their steps "
            "may not match. Read the runs' trainer_state.json files instead."
        )
        yield trap("unequal_steps", "", message)
    for arm, digests in arms.items():
        if any(each.discards_responses for each in digests):
            message = (
                "This arm generated responses that it did not train on, and its logs do not count their tokens. At "
                "equal steps it used more sampling than its curves show, and it cannot be compared at equal tokens."
            )
            yield trap("uncounted_tokens", arm, message)
        names: dict[str | None, list[str]] = {}
        for each in digests:
            names.setdefault(stated_seed(each.log.name), []).append(each.log.name)
        if repeats := [group for seed, group in names.items() if seed and len(group) > 1]:
            message = (
                f"{repeats[0][0]} and {repeats[0][1]} are named after the same seed, but count as independent runs. "
                "If one continues the other, put both in one folder and match that."
            )
            yield trap("repeated_seed", arm, message)
