"""The files that a verl config names. They may be on another machine."""

import os
from pathlib import Path
from typing import Any

from ablate.config.sources import Source
from ablate.errors import InputError
from ablate.tables import read_table
from ablate.tables.table import Table
from ablate.tasks import flaws
from ablate.tasks.columns import HEADINGS
from ablate.tasks.sources import read_source
from ablate.verl_import.conversion import Conversion

MISSING_PATH = "This path is needed to plan the sweep, but is not on this machine: {}"


def local_path(verl: Conversion, key: str, name: str) -> str:
    """Makes the path absolute: verl resolves it from the working directory, but a sweep starts from its own folder."""
    if "://" in name:
        verl.refuse(key, "only local files can be read. Copy it to this machine.")
    if os.path.exists(path := os.path.expanduser(name)):
        return str(Path(path).absolute())
    verl.differs(MISSING_PATH.format(name), key)
    return name


def model_path(verl: Conversion, key: str) -> str:
    name = verl.text(key)
    is_folder = os.path.exists(name) or name.startswith(("/", ".", "~")) or name.count("/") > 1
    return local_path(verl, key, name) if is_folder else name


def data_paths(verl: Conversion, key: str) -> list[str]:
    names = value if isinstance(value := verl.value(key), list) else [verl.text(key)]
    if not names or not all(isinstance(name, str) and name for name in names):
        verl.refuse(key, "should be a file or a list of files.")
        return []
    return [local_path(verl, key, name) for name in names]


def tables(verl: Conversion, key: str, paths: list[str]) -> list[Table]:
    """The tables in these files, or an empty list if any file is missing."""
    try:
        return [read_table(Path(path), HEADINGS) for path in paths] if all(map(os.path.isfile, paths)) else []
    except InputError as error:
        verl.refuse(key, str(error))
        return []


def check_text_only(verl: Conversion, key: str, source: dict[str, Any]) -> None:
    """Planning would refuse images too, but without the advice to keep verl as the trainer."""
    try:
        for problems in read_source(Source(**source), "eval", graded=False).sets.values():
            list(flaws.check(problems))
    except InputError as error:
        verl.refuse(key, str(error))


def copies_per_set(verl: Conversion, key: str, source: dict[str, Any]) -> dict[str, int]:
    try:
        return read_source(Source(**source), "eval", graded=False).copies
    except InputError as error:
        verl.refuse(key, str(error))
        return {}
