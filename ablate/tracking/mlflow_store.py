"""What can be done with MLflow's store without waiting for MLflow to be imported."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

DATABASE = "mlflow.db"
ARTIFACTS = "mlartifacts"
START_SCRIPT_VARIABLE = "ABLATE_UI_SCRIPT"
"""Hands MLflow's server the script that `ablate ui` adds to its page."""


def users_tracking_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def follow_move(out: Path) -> None:
    """MLflow stores the absolute paths of artifacts. Point them into `out`, wherever that is now."""
    place = (out.resolve() / ARTIFACTS).as_uri()
    with closing(sqlite3.connect(out / DATABASE, timeout=60)) as database, database:
        for (old,) in database.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall():
            if old != place and old.endswith(f"/{ARTIFACTS}"):
                database.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE artifact_location = ?", (place, old)
                )
                database.execute("UPDATE runs SET artifact_uri = replace(artifact_uri, ?, ?)", (f"{old}/", f"{place}/"))


def experiment_ids(out: Path) -> dict[str, int]:
    """The id of each experiment that has not been deleted, by name."""
    with closing(sqlite3.connect(out / DATABASE, timeout=60)) as database:
        return dict(database.execute("SELECT name, experiment_id FROM experiments WHERE lifecycle_stage = 'active'"))
