"""Remembers what a `--rerun` has already set out to replace, so that repeating an interrupted one carries on."""

from collections.abc import Iterable
from pathlib import Path

from ablate.digests import short_hash
from ablate.records import files
from ablate.records.run_folder import RunFolder


class Rerun:
    def __init__(self, out: Path, sweeps: Iterable[str]) -> None:
        self._file = out / f".rerun-{short_hash(sorted(sweeps))}.json"
        self.begun: set[str] = set((files.read_json(self._file) or {}).get("begun", ()))
        """Run ids, and the names of searches."""
        folders = (RunFolder(out, key) for key in self.begun)
        if not any(folder.path.is_dir() and folder.outcome().status == "pending" for folder in folders):
            self.begun = set()  # Other commands have finished it.

    def begin(self, keys: Iterable[str]) -> None:
        self.begun.update(keys)
        files.write_json(self._file, {"begun": sorted(self.begun)})

    def finish(self) -> None:
        self._file.unlink(missing_ok=True)
