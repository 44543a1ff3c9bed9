"""Find the files that a sweep names."""

import glob
import os
import re
from difflib import get_close_matches
from pathlib import Path

from ablate.spec.yaml_nodes import Node


def located(name: str, beside: Path) -> str:
    """A relative path is looked for beside the file that names it, and then in the working folder."""
    for folder in (beside, Path()):
        path = folder / os.path.expanduser(name)
        if os.path.exists(path):
            return str(path.resolve())
    return name


def existing_file(node: Node, beside: Path) -> str:
    if not os.path.isfile(path := located(node.text(), beside)):
        raise node.error(missing_path("file", beside / path))
    return path


def data_paths(node: Node, beside: Path) -> str | list[str]:
    """The files and folders that a name, a glob or a list of them stands for."""
    paths = list(dict.fromkeys(path for item in node.items() for path in _matches(item, beside)))
    if not paths:
        raise node.error("this names no file.")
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
        # Links stay as they are: in the hub's cache they lead to files with no suffix.
        if os.path.exists(path := folder / os.path.expanduser(name)):
            return [str(path.parent.resolve() / path.name)]
        if "\0" not in name and (found := glob.glob(os.path.expanduser(name), root_dir=folder, recursive=True)):  # noqa: PTH207
            return sorted(str(folder.resolve() / each) for each in found if os.path.isfile(folder / each))
    hint = f" For a data set on the hub, write {{hub: {name}}}." if re.fullmatch(r"[\w-]+/[\w-]+", name) else ""
    raise node.error(missing_path("file", beside / name) + hint)
