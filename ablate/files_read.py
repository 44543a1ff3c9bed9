"""Records which files a user's code reads, through Python's audit events."""

import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from ablate.digests import checksum, file_digest, short_hash
from ablate.users_code import is_library

MISSING = "missing"
MAX_FILES = 1000
SYSTEM_FOLDERS = ("/dev/", "/etc/", "/proc/", "/run/", "/sys/", "/usr/")
Reading = tuple[str, str | None]
"""A file's path relative to the code's folder, and its digest. The digest is None if the code writes the file."""
READINGS: dict[str, set[Reading]] = defaultdict(set)
"""What each plug-in and reward of this process has read, by its `identity`."""
_opened_with_module: dict[str, dict[str, bool]] = {}
"""For each module that a plug-in imported, all that this plug-in opened. A second import opens nothing."""
_watchers: list["Watcher"] = []


def content_digest(path: Path) -> str:
    """For Python, it ignores comments and layout. For a folder, it covers only the names in it."""
    try:
        if path.is_dir():
            return short_hash(sorted(entry.name for entry in path.glob("[!._]*")))
        return _content_digest(path, checksum(path)) if path.is_file() else MISSING
    except OSError:
        return MISSING


class Watcher:
    """Records the files that Python opens or imports, apart from those of libraries and those in hidden folders."""

    def __init__(self, folder: Path, package: str = "", known: tuple[str, ...] = ()) -> None:
        """`package` is a library in `folder` that counts as the user's. The `known` files are left out."""
        _install_hook()
        self._folder = folder
        self._package = f"{folder / package}/" if package else None
        self._known = known
        self._opened: dict[str, bool] = {}  # Whether it was opened for writing, by path.
        self._listed: set[str] = set()
        self._has_spawned = False
        self._readings: set[Reading] = set()
        self._fresh: set[Reading] = set()

    @contextmanager
    def watching(self, source: str = "") -> Iterator[None]:
        """`source` is the code being loaded, if other plug-ins in this process may have imported its modules."""
        self._opened, self._listed, self._has_spawned, start = {}, set(), False, time.time()
        _watchers.append(self)
        try:
            yield
        finally:
            _watchers.remove(self)
            for name in _opened_with_module.keys() & re.findall(r"\w+", source):
                self._opened = _opened_with_module[name] | self._opened
            for path, is_written in list(self._opened.items()):
                self._add(path, is_written, start)
                if source and path.endswith((".py", ".pyc")) and self._name_of(path):
                    stem = Path(path).name.partition(".")[0]
                    name = Path(path.replace("/__pycache__", "")).parent.name if stem == "__init__" else stem
                    _opened_with_module.setdefault(name, self._opened)

    def take(self) -> set[Reading]:
        """The readings that are new since the last call."""
        fresh, self._fresh = self._fresh, set()
        return fresh

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"):
            self._has_spawned = True
        elif event in ("os.scandir", "os.listdir") and isinstance(arguments[0], str | os.PathLike):
            self._listed.add(os.path.abspath(arguments[0]))  # noqa: PTH100
        elif event in ("open", "sqlite3.connect", "os.rename"):
            path = arguments[event == "os.rename"]
            is_written = event == "os.rename" or (event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
            if isinstance(path, str | bytes | os.PathLike):
                path = re.sub(r"^file:|\?.*", "", os.fsdecode(path)) if event == "sqlite3.connect" else path
                path = os.path.abspath(os.fsdecode(path))  # noqa: PTH100 (Resolving would follow links.)
                self._opened[path] = is_written or self._opened.get(path, False)

    def _add(self, path: str, is_written: bool, start: float) -> None:
        if "/__pycache__/" in path:
            if is_written or not path.endswith(".pyc"):
                return
            path = str(Path(path).parents[1] / f"{Path(path).name.partition('.')[0]}.py")
        if not (name := self._name_of(path)) or os.path.isdir(path):
            return
        is_inside = not name.startswith("..")
        if not os.path.isfile(path):  # An optional file, unless it was a temporary one.
            if is_inside and not (is_written or self._has_spawned or path.endswith((".py", ":memory:"))):
                self._record((name, MISSING))
            return
        # A program that the code started may have written it, and SQLite writes without Python's help.
        may_be_output = self._has_spawned or path.endswith((".db", ".sqlite", ".sqlite3"))
        is_output = is_written or (may_be_output and Path(path).stat().st_mtime > start - 0.02)
        self._record((name, None if is_output else content_digest(Path(path))))
        # If the code lists a folder of data, a new file in it may change the scores.
        folder, folder_name = Path(path).parent, str(Path(name).parent)
        if is_inside and folder_name != "." and not path.endswith(".py") and (is_output or str(folder) in self._listed):
            self._listed.discard(str(folder))
            self._record((folder_name, None if is_output else content_digest(folder)))

    def _record(self, reading: Reading) -> None:
        if (
            reading not in self._readings
            and (reading[0], None) not in self._readings
            and len(self._readings) < MAX_FILES
        ):
            self._readings.add(reading)
            self._fresh.add(reading)

    def _name_of(self, path: str) -> str | None:
        if is_library(path) and not (self._package and path.startswith(self._package)):
            return None
        parts = Path(name := os.path.relpath(path, self._folder)).parts
        is_hidden = any(part.startswith(".") and part != ".." for part in parts[:-1])
        is_hidden |= Path(path).name.startswith((".env", ".netrc"))  # They hold keys, which do not change a score.
        return (
            None if is_hidden or name in self._known or (parts[0] == ".." and path.startswith(SYSTEM_FOLDERS)) else name
        )


@cache
def _install_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _watchers:
            _watchers[-1].hear(event, arguments)

    sys.addaudithook(hook)


@lru_cache(maxsize=2**14)
def _content_digest(path: Path, file_checksum: str) -> str:
    with suppress(SyntaxError, ValueError, RecursionError):
        if path.suffix == ".py":
            return file_digest(path.read_text(encoding="utf-8-sig"))
    return file_checksum[:16]
