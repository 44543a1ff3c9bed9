"""Finds the files that a sweep refers to."""

import glob
import os
import re
from difflib import get_close_matches
from pathlib import Path

from ablate.spec.yaml_nodes import Node


def resolve_path(name: str, beside: Path) -> str:
    """Look for a relative path in `beside`, then in the working folder. Return `name` if it is in neither."""
    for folder in (beside, Path()):
        path = folder / os.path.expanduser(name)
        if os.path.exists(path):
            return str(path.resolve())
    return name


def existing_file(node: Node, beside: Path) -> str:
    if not os.path.isfile(path := resolve_path(node.text(), beside)):
        raise node.error(missing_path("file", beside / path))
    return path


def data_paths(node: Node, beside: Path) -> str | list[str]:
    """Expand a path, a glob or a list of them into the matching files and folders."""
    paths = list(dict.fromkeys(path for item in node.items() for path in _matches(item, beside)))
    if not paths:
        raise node.error("no files match this path.")
    return paths if len(paths) > 1 else paths[0]


def missing_path(what: str, path: Path) -> str:
    try:
        nearest = get_close_matches(path.name, {entry.name for entry in path.parent.iterdir()} - {path.name}, n=1)
    except (OSError, ValueError):
        nearest = []
    return f"there is no {what} {str(path)!r}." + (
        f" Did you mean {str(path.parent / nearest[0])!r}?" if nearest else ""
    )


def _matches(node: Node, beside: Path) -> list[str]:
    name = node.text()
    for folder in (beside, Path()):
        # Do not resolve a symlinked file: in the hub's cache, the target has no file extension.
        if os.path.exists(path := folder / os.path.expanduser(name)):
            return [str(path.parent.resolve() / path.name)]
        if "\0" not in name and (matches := glob.glob(os.path.expanduser(name), root_dir=folder, recursive=True)):  # noqa: PTH207
            return sorted(str(folder.resolve() / match) for match in matches if os.path.isfile(folder / match))
    hint = f" For a dataset on the hub, write {{hub: {name}}}." if re.fullmatch(r"[\w-]+/[\w-]+", name) else ""
    raise node.error(missing_path("file", beside / name) + hint)
