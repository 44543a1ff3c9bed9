"""Shares validated rows with helper processes, because validating a million rows again takes several seconds."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_facts: dict[str, NDArray[Any]] = {}


def cached(key: object, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    if name not in _facts:
        _facts[name] = compute()
    return _facts[name]


def export_rows(folder: Path, saved: set[str]) -> None:
    """Saves the entries that are not yet in `saved`, for another process to load with `import_rows`."""
    for name in _facts.keys() - saved:
        np.save(folder / name, _facts[name])
        saved.add(name)


def import_rows(folder: Path) -> None:
    _facts.update({file.stem: np.load(file) for file in folder.glob("*.npy")})
