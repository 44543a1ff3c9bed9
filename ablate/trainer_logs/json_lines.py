"""One JSON object per line, with a step. verl's file logger nests the metrics under `data`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from ablate.trainer_logs.log import STEP_FIELDS, History, Keep, Log, as_step
from ablate.trainer_logs.streams import open_log

WRAPPERS = ("data", "metrics")


def read_json_lines(path: Path, keep: Keep | None) -> Log | None:
    """None unless some line is an object with a step."""
    history, kind = History(keep), "JSON lines"
    with open_log(path) as file:
        for line in file:
            try:
                row = from_json(line, cache_strings="keys")
            except ValueError:
                history.damaged_lines += not line.isspace()
                continue
            if not isinstance(row, dict):
                continue
            if list(row) == ["step", "data"] and isinstance(data := row["data"], dict):
                kind = "verl's file logger"
                if "null" in line:  # That is how it writes NaN and infinity.
                    row["data"] = {name: math.nan if value is None else value for name, value in data.items()}
            step_field = next((name for name in STEP_FIELDS if row.get(name) is not None), "")
            step = as_step(row.pop(step_field, None))
            if step is not None:
                history.add_fields(step, _flat(row))
    return history.log(path, kind) if history.last_step >= 0 else None


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    for wrapper in WRAPPERS:
        if isinstance(row.get(wrapper), dict):
            row = row.pop(wrapper) | row
    return dict(_leaves(row, "")) if dict in map(type, row.values()) else row


def _leaves(fields: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        yield from _leaves(value, f"{prefix}{name}/") if isinstance(value, dict) else [(prefix + name, value)]
