"""`ablate clean`: shows what can be deleted, asks, and deletes it."""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from rich.filesize import decimal as size_text

from ablate.cli.output import say, say_json, say_table
from ablate.errors import InputError, Origin
from ablate.records.cleanup import Item, Kind, Selection, Survey, delete
from ablate.records.run_folder import RESULTS, STORE
from ablate.terminal import tell

NAMES: dict[Kind, str] = {
    "weights": "final weights",
    "checkpoint": "checkpoints",
    "output": "your trainer's files",
    "leftover": "half-written files",
}


def run_clean(out: Path, selection: Selection, *, yes: bool, dry_run: bool, as_json: bool) -> None:
    if not (out / STORE).is_dir():
        raise InputError(f"there are no runs in {out}.", Origin("--out"))
    if as_json and not (yes or dry_run):
        raise InputError("pass --yes or --dry-run as well, because it cannot ask a question.", Origin("--json"))
    survey = Survey(out, selection)
    items = survey.items()
    offered = [item for item in items if not item.kept_because]
    if not as_json:
        _print_offer(offered, [item for item in items if item.kept_because], survey.checkpoint_dirs())
    deleted: list[Item] = []
    if offered and not dry_run and (yes or _user_agrees()):
        # A sweep may have started while the question was waiting.
        still_offered = set(Survey(out, selection).items())
        deleted = [item for item in offered if item in still_offered and delete(item)]
        tell(f"Freed {_total(deleted)}.")
        if skipped := set(offered) - set(deleted):
            tell(f"Kept {_total(list(skipped))}, because other commands have started to use those runs.")
    if as_json:
        freed = set(deleted)
        say_json({"freed_bytes": sum(item.size for item in deleted), "items": [_record(x, x in freed) for x in items]})


def _print_offer(offered: list[Item], kept: list[Item], checkpoint_dirs: list[str]) -> None:
    for heading, items in (("To delete:", offered), ("To keep:", kept)):
        if items:
            say(heading)
            say_table(("sweep", "what", "runs", "size", "why"), _grouped_rows(items))
            say()
    for folder in checkpoint_dirs:
        say(f"Checkpoints in {folder} (train.checkpoint_dir) are not cleaned.")
    if not offered:
        say("There is nothing to delete.")
        return
    say(f"This would free {_total(offered)}. Results, logs and reports are kept, and the runs stay cached.")
    if any(item.kind == "weights" for item in offered):
        say("`ablate export` and `ablate eval` need final weights. Pass --keep-weights to keep them.")
    if any(item.kind != "leftover" and item.status not in RESULTS for item in offered):
        say("The unfinished runs will start again from step 0.")


def _grouped_rows(items: list[Item]) -> list[list[str]]:
    groups: dict[tuple[str, str, str], list[Item]] = defaultdict(list)
    for item in items:
        what = NAMES[item.kind] + " of unfinished runs" * (item.status not in RESULTS)
        groups[", ".join(item.sweeps) or "(none)", what, item.kept_because].append(item)
    return [
        [sweeps, what, str(len({item.folder.path for item in group})), _total(group), reason]
        for (sweeps, what, reason), group in sorted(groups.items())
    ]


def _user_agrees() -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError("nothing was deleted, because there is no terminal to ask on. Pass --yes to delete.")
    sys.stdout.flush()
    print("Delete? [y/N] ", end="", file=sys.stderr, flush=True)
    if not (agrees := sys.stdin.readline().strip().lower() in ("y", "yes")):
        tell("Nothing was deleted.")
    return agrees


def _total(items: list[Item]) -> str:
    return size_text(sum(item.size for item in items))


def _record(item: Item, is_deleted: bool) -> dict[str, Any]:
    return {
        "run": item.folder.path.name,
        "sweeps": item.sweeps,
        "kind": item.kind,
        "path": str(item.path),
        "bytes": item.size,
        "kept_because": item.kept_because or None,
        "deleted": is_deleted,
    }
