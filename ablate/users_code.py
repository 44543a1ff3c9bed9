"""Tells a user's own code from libraries, to say where it failed."""

import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any


def place_of(error: BaseException) -> str:
    """` (FILE, line N)` for the last of the user's own lines in the traceback, or an empty string."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    first_of_ours = next((index for index, (file, _) in enumerate(frames) if is_library(file)), 0)
    own = [(file, line) for file, line in frames[first_of_ours:] if file.endswith(".py") and not is_library(file)]
    return f" ({Path(own[-1][0]).name}, line {own[-1][1]})" if own else ""


def definition_of(function: Any) -> str:
    """` (FILE, line N)` for a function's definition, or an empty string."""
    code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    return f" ({Path(code.co_filename).name}, line {code.co_firstlineno})" if code else ""


def loaded_sources(package: str) -> Iterator[str]:
    """The source of each imported module that is the user's own, or is in `package`."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if file.endswith(".py") and (name.partition(".")[0] == package or not is_library(file)):
            with suppress(OSError):
                yield Path(file).read_text(encoding="utf-8", errors="replace")


def is_library(path: str) -> bool:
    return path.startswith(_library_folders()) or "/site-packages/" in path


@cache
def _library_folders() -> tuple[str, ...]:
    package = Path(__file__).parent
    folders: list[Path | str] = [
        package,
        *(child for child in package.iterdir() if child.is_symlink()),
        sysconfig.get_path("stdlib"),
    ]
    folders += site.getsitepackages()
    return tuple({f"{path}/" for folder in folders for path in (folder, os.path.realpath(folder))})
