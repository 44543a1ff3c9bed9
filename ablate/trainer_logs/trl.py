"""TRL and other trainers built on transformers: trainer_state.json, and the dicts that they print."""

import ast
import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ablate.errors import InputError, Origin
from ablate.text_files import read_text
from ablate.trainer_logs.log import History, Keep, Log, NoMetricsError, as_step
from ablate.trainer_logs.streams import blocks

STATE = "trainer_state.json"
STATE_KIND, PRINTED_KIND = f"TRL's {STATE}", "TRL's console output"
PRINTED = re.compile(r"\{'[^{}\n]*'epoch': [^{}\n]*\}")


def read_latest_state(folder: Path, keep: Keep | None) -> Log | None:
    """Each state holds the whole history up to its step, so only the latest is needed."""
    checkpoints = {
        int(match[1]): path
        for path in folder.glob(f"checkpoint-*/{STATE}")
        if (match := re.fullmatch(r"checkpoint-(\d+)", path.parent.name))
    }
    if (final := folder / STATE).is_file() and (state := _state(final))["global_step"] >= max(checkpoints, default=0):
        return _as_log(state, final, keep)
    return read_state(checkpoints[max(checkpoints)], keep) if checkpoints else None


def read_state(path: Path, keep: Keep | None) -> Log:
    return _as_log(_state(path), path, keep)


def _as_log(state: dict[str, Any], path: Path, keep: Keep | None) -> Log:
    history = History(keep)
    for row in state["log_history"]:
        if isinstance(row, dict) and (step := as_step(row.pop("step", None))) is not None:
            history.add_fields(step, row)
    history.last_step = max(history.last_step, state["global_step"])
    return history.log(path, STATE_KIND, planned_steps=as_step(state.get("max_steps")) or None)


def read_printed(path: Path, keep: Keep | None) -> Log | None:
    """The lines have no step, and buffering parts them from the progress bar, so training lines are counted instead."""
    history, epochs = History(keep), [0.0]
    for row in _printed_rows(path):
        epoch = row["epoch"]
        if "train_runtime" in row:
            continue
        if any(name.startswith("eval_") for name in row):
            step = len(epochs) - 1 if epoch == epochs[-1] else bisect_left(epochs, epoch)
        else:
            if epoch < epochs[-1]:  # Resumed from a checkpoint.
                del epochs[bisect_left(epochs, epoch, 1) :]
            step = len(epochs)
            epochs.append(epoch)
        history.add_fields(step, {name: value for name, value in row.items() if name != "epoch" or step < len(epochs)})
    if history.last_step < 0:
        return None
    note = "TRL prints no step, so each printed line of training metrics counts as one step."
    return history.log(path, PRINTED_KIND, [note], settings={"epochs_per_line": f"{epochs[:2][-1]:.2g}"})


def _printed_rows(path: Path) -> Iterator[dict[str, float]]:
    for block in blocks(path):
        for text in PRINTED.findall(block):
            with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
                fields = ast.literal_eval(re.sub(r": (-?(?:nan|inf))\b", r": '\1'", text))
                row = {}
                for name, value in fields.items() if isinstance(fields, dict) else ():
                    with suppress(TypeError, ValueError, OverflowError):
                        row[str(name)] = float(value)  # Since transformers 5, numbers are printed as strings.
                if row.get("epoch", -1) >= 0:
                    yield row


def _state(path: Path) -> dict[str, Any]:
    try:
        state = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        message = f"this is not complete JSON ({error.msg}). Is the trainer still writing it?"
        raise NoMetricsError(message, Origin(str(path), error.lineno)) from None
    if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
        raise InputError(f"this is not a {STATE}: it has no log_history.", Origin(str(path)))
    return state | {"global_step": as_step(state.get("global_step")) or 0}
