"""Finds a stored sweep by its name or its file."""

import os
from pathlib import Path

from ablate.errors import InputError
from ablate.records.manifest import REPORT_JSON, Manifest, load_manifest, sweep_names
from ablate.spec.yaml_nodes import load_file


def stored_sweep(sweep: str, out: Path) -> Manifest:
    if sweep not in sweep_names(out):
        if os.path.isfile(sweep):
            name = load_file(Path(sweep)).mapping().get("name")
            sweep = name.text().strip() if name else Path(sweep).stem
        elif os.path.isfile(out / sweep / REPORT_JSON):
            raise InputError(
                f"{out / sweep} holds a report, but no sweep with stored runs. To get its results again, repeat the "
                "command at the end of that report."
            )
    return load_manifest(out, sweep)
