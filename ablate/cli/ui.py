"""`ablate ui`: starts MLflow's server on the loopback interface."""

import os
import shutil
import socket
import sys
from pathlib import Path

from ablate.errors import InputError, Origin
from ablate.terminal import tell
from ablate.tracking.mirror import DATABASE, follow_move, users_tracking_uri

HOST = "127.0.0.1"
# The server would otherwise start job workers, and fetch a catalogue of models from the internet.
SERVER_SETTINGS = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}


def serve(out: Path, port: int) -> None:
    store = users_tracking_uri()
    if store and store.startswith(("http://", "https://", "databricks")):
        tell(f"MLFLOW_TRACKING_URI points to a server that has its own UI. Open it instead: {store.rpartition('@')[2]}")
        return
    if store is None:
        if not (out / DATABASE).is_file():
            raise InputError(f"there is no {out / DATABASE}. Use `ablate run` first, or set --out.")
        follow_move(out)
        os.chdir(out)
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        raise InputError(f"port {port} is not available. Choose another port.", Origin("--port")) from None
    tell(f"The MLflow UI will be at http://{HOST}:{port} in a few seconds. Press Ctrl-C to stop it.")
    options = ["--backend-store-uri", store or f"sqlite:///{DATABASE}", "--host", HOST, "--port", str(port)]
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1", *options]
    # If MLflow finds the docker program, it connects to Docker's socket to look for containers of its own.
    path = os.pathsep.join(folder for folder in os.get_exec_path() if not shutil.which("docker", path=folder))
    os.execve(sys.executable, command, {**SERVER_SETTINGS, **os.environ, "PATH": path})
