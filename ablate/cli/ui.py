"""`ablate ui`: starts MLflow's server on the loopback interface."""

import os
import socket
import sqlite3
import sys
from importlib.metadata import entry_points
from pathlib import Path

from ablate.errors import InputError, Origin, unknown
from ablate.records.manifest import FILE, TRIALS
from ablate.terminal import tell
from ablate.tracking.mlflow_store import (
    DATABASE,
    START_SCRIPT_VARIABLE,
    experiment_ids,
    follow_move,
    users_tracking_uri,
)

HOST = "127.0.0.1"
# The server would otherwise start job workers, and fetch a catalogue of models from the internet.
SERVER_SETTINGS = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
# The access log would scroll the address off the screen. MLflow's lifespan hook does nothing for the pages about runs:
# it connects to Docker to look for its assistant's containers, and prints a traceback on Ctrl-C.
UVICORN_OPTIONS = "--no-access-log --lifespan off"
APP_NAME = "ablate"
# MLflow's page has two modes, and in the default one every experiment opens on its traces. The server has no setting
# for this: the mode is stored in the browser. A mode that the user has chosen there is left alone.
START_SCRIPT = """
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
if (!location.hash) location.replace("{route}");
"""


def serve(out: Path, sweep: str | None, port: int) -> None:
    store, route = users_tracking_uri(), "#/experiments"
    if store and store.startswith(("http://", "https://", "databricks")):
        tell(f"MLFLOW_TRACKING_URI points to a server that has its own UI. Open it instead: {store.rpartition('@')[2]}")
        return
    if store is None:
        if not (out / DATABASE).is_file():
            raise InputError(f"there is no {out / DATABASE}. Use `ablate run` first, or set --out.")
        try:
            follow_move(out)
            route += _runs_table(out, sweep)
        except sqlite3.Error as error:
            raise InputError(
                f"cannot open {out / DATABASE}: {error}. If it is damaged, delete it: the next `ablate run` of each "
                "sweep copies its runs again."
            ) from None
        os.chdir(out)
    elif sweep:
        tell(f"MLFLOW_TRACKING_URI is set, so the UI opens on that store's list of experiments. Choose {sweep} there.")
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        raise InputError(f"port {port} is not available. Choose another port.", Origin("--port")) from None
    tell(f"The MLflow UI will be ready in a few seconds. Press Ctrl-C to stop it.\nhttp://{HOST}:{port}/{route}")
    options = ["--backend-store-uri", store or f"sqlite:///{DATABASE}", "--host", HOST, "--port", str(port)]
    options += ["--uvicorn-opts", UVICORN_OPTIONS]
    if entry_points(group="mlflow.app", name=APP_NAME):  # It is absent if ablate is run without being installed.
        options += ["--app-name", APP_NAME]
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1", *options]
    script = {START_SCRIPT_VARIABLE: START_SCRIPT.format(route=route)}
    os.execve(sys.executable, command, {**SERVER_SETTINGS, **os.environ, **script})


def _runs_table(out: Path, sweep: str | None) -> str:
    """The route to the runs of `sweep`, or of the sweep that was run last, below the list of experiments."""
    experiments = experiment_ids(out)
    if sweep is None:
        plans = [path for file in (FILE, TRIALS) for path in out.glob(f"*/{file}") if path.parent.name in experiments]
        if not plans:
            return ""
        sweep = max(plans, key=lambda path: path.stat().st_mtime).parent.name
    if sweep not in experiments:
        raise InputError(f"in {out / DATABASE}, {unknown('sweep', sweep, experiments.keys() - {'Default'})}")
    return f"/{experiments[sweep]}/runs?workflowType=machine_learning"
