"""Loads Hugging Face datasets from the Hub or from a folder. This is the only module that imports `datasets`."""

import os
from typing import Any

from ablate.config.sources import Source
from ablate.errors import InputError, unknown
from ablate.tables.arrow import ArrowTable
from ablate.tasks.problem import Split

DEFAULT_SPLITS = {"train": ("train",), "validation": ("validation",), "eval": ("test", "validation")}


def read_data_set(name: str, source: Source, use: Split) -> ArrowTable:
    import datasets

    datasets.disable_progress_bars()
    loaded: Any
    try:
        if any(os.path.isfile(f"{name}/{marker}") for marker in ("dataset_dict.json", "state.json")):
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, source.subset, data_files=source.files, revision=source.revision)
    except Exception as error:  # The library and the hub's client raise many unrelated types.
        reason = " ".join(str(error.__cause__ or error).split())
        raise InputError(f"cannot load the dataset {name}: {reason:.300}") from None
    if isinstance(loaded, dict):
        split = source.split or next((each for each in DEFAULT_SPLITS[use] if each in loaded), None)
        if split is None and len(loaded) > 1:
            raise InputError(f"{name} has the splits {', '.join(loaded)}. Choose one with `split`.")
        if split is not None and split not in loaded:
            raise InputError(f"{name}: {unknown('split', split, loaded)}")
        loaded = loaded[split or next(iter(loaded))]
    return ArrowTable(loaded.with_format("arrow")[:], name)
