"""Spares a helper process the checking of rows that this process has checked: for a million, that takes seconds."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_facts: dict[str, NDArray[Any]] = {}


def remembered(key: object, find: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    if name not in _facts:
        _facts[name] = find()
    return _facts[name]


def give(folder: Path, given: set[str]) -> None:
    for name in _facts.keys() - given:
        np.save(folder / name, _facts[name])
        given.add(name)


def take(folder: Path) -> None:
    _facts.update({file.stem: np.load(file) for file in folder.glob("*.npy")})
