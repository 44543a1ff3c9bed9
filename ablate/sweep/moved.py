"""Finds the files of a stored run again after its project has been moved."""

import os
from functools import cache
from pathlib import Path
from typing import Any

from ablate.config import RunConfig
from ablate.terminal import tell

LEVELS_ABOVE_OUT = 3
PATH_KEYS = ("path", "folder", "inputs")


def relocated(config: dict[str, Any], out: Path) -> RunConfig:
    """A stored config, with each path that no longer exists replaced by its new place, if it has one near `out`."""

    def visit(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [visit(item, key) for item in value]
        if isinstance(value, dict) and key not in ("arguments", "tricks", "sources", "where", "template_options"):
            return {name: visit(item, name) for name, item in value.items()}
        is_lost = key in PATH_KEYS and isinstance(value, str) and value.startswith("/") and not os.path.exists(value)
        return _new_place(value, out.resolve(), Path.cwd()) if is_lost else value

    content = visit(config, "")
    phase = content
    while phase:
        for reward in (*phase["rewards"], *phase["eval"]["rewards"]):
            if (reward.get("code") or {}).get("sources"):
                reward["code"]["folder"] = str(Path(reward["path"]).parent)
        phase = (phase.get("prefix") or {}).get("config")
    return RunConfig.model_validate(content)


@cache
def _new_place(path: str, out: Path, working_folder: Path) -> str:
    """The file that shares the longest ending with the old path."""
    parts = Path(path).parts
    for start in range(1, len(parts)):
        for root in (*[out, *out.parents][: LEVELS_ABOVE_OUT + 1], working_folder):
            if os.path.exists(place := root.joinpath(*parts[start:])):
                tell(f"{path} no longer exists. Using {place}.")
                return str(place)
    return path
