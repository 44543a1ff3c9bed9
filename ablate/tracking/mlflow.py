"""Copies a sweep's run folders to MLflow from a separate process, and reads MLflow experiments.

This is the only module that imports MLflow. Tags on each MLflow run record how much of it has been copied, so a later
pass can catch up after an outage.
"""

import hashlib
import json
import os
import re
import select
import socket
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from ablate import processes
from ablate.errors import InputError, unknown
from ablate.records import files
from ablate.records.manifest import (
    FILE,
    REPORT_HTML,
    REPORT_JSON,
    TRIALS,
    Variant,
    cell_label,
    flatten,
    run_label,
    show,
    stored_manifests,
)
from ablate.records.run_folder import RunFolder, Status
from ablate.tracking.mirror import ARTIFACTS, DATABASE, follow_move, users_tracking_uri

POLL_SECONDS = 3
MAX_BATCH_METRICS, MAX_BATCH_PARAMS, MAX_VALUE_LENGTH, MAX_NAME_LENGTH = 1000, 100, 6000, 250
MLFLOW_STATUSES: dict[Status, str] = {
    "finished": "FINISHED",
    "diverged": "FINISHED",
    "starved": "FINISHED",
    "failed": "FAILED",
    "pending": "KILLED",
}


def mlflow_name(name: str) -> str:
    """Sanitize a name. MLflow allows only word characters and ` ./-`, and the name must be a plain relative path."""
    parts = re.sub(r"[^\w ./-]", "_", name.replace("@", "_at_"))[:MAX_NAME_LENGTH].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


class Tracker:
    def __init__(self, out: Path, sweep: str) -> None:
        self._out = out
        self._sweep = sweep
        # Other people may log the same sweep to the same server. This id keeps us from changing their runs.
        self._store = hashlib.sha256(f"{socket.gethostname()}:{out}".encode()).hexdigest()[:16]
        self._client = MlflowClient(users_tracking_uri() or _local_store(out))
        if experiment := self._client.get_experiment_by_name(sweep):
            self._experiment = experiment.experiment_id
        else:
            artifacts = None if users_tracking_uri() else (out / ARTIFACTS).as_uri()
            self._experiment = self._client.create_experiment(sweep, artifacts)
        self._mlflow_runs: dict[str, tuple[str, dict[str, str]]] = {
            run.data.tags.get("ablate.key", ""): (run.info.run_id, run.data.tags)
            for run in _runs_of(self._client, self._experiment)
        }
        if not users_tracking_uri():  # The store in `out` is ours alone, even if the folder has moved.
            known = [tags["ablate.store"] for _, tags in self._mlflow_runs.values() if "ablate.store" in tags]
            self._store = known[0] if known else self._store

    def copy_runs(self, heartbeat: Callable[[], None]) -> None:
        """Read the stored plans again on every call, because a pilot or a search adds runs as it goes."""
        for manifest in stored_manifests(self._out, self._sweep, TRIALS, FILE):
            for variant, seed, run_id in manifest.runs():
                self._copy_run(RunFolder(self._out, run_id), variant, seed)
                heartbeat()

    def copy_report(self) -> None:
        folder = self._out / self._sweep
        digest = hashlib.sha256((folder / REPORT_HTML).read_bytes()).hexdigest()
        key = f"report:{self._store}"
        if key not in self._mlflow_runs:
            self._create(key, "report", None)
        mlflow_id, tags = self._mlflow_runs[key]
        if tags.get("ablate.report") != digest:
            for name in (REPORT_HTML, REPORT_JSON):
                self._client.log_artifact(mlflow_id, str(folder / name))
            self._client.set_terminated(mlflow_id)
            (manifest,) = stored_manifests(self._out, self._sweep, FILE)
            self._tag(key, {"ablate.report": digest, "mlflow.note.content": manifest.question})

    def _copy_run(self, folder: RunFolder, variant: Variant, seed: int) -> None:
        provenance = folder.read("provenance")
        # Read in this order, so that a run that ends meanwhile is not marked as killed or closed without its last
        # steps.
        running, outcome = folder.is_running(), folder.outcome()
        if provenance is None or folder.is_superseded() or folder.void_reason():
            return
        label = run_label(variant, seed)
        key = f"{provenance['attempt']}:{hashlib.sha256(label.encode()).hexdigest()[:16]}"
        status = "running" if running and outcome.status == "pending" else outcome.status
        if key not in self._mlflow_runs:
            self._create(key, label, provenance["started"])
        mlflow_id, tags = self._mlflow_runs[key]
        if tags.get("status") == status != "running":
            return
        if "status" not in tags:
            self._log_params_and_tags(key, folder.path.name, variant, seed, provenance)
        rows = folder.rows("metrics")
        if folder.read("provenance") != provenance:
            return  # The run was restarted while we were reading it.
        self._copy_rows(key, rows)
        if status == "running" and tags.get("status", status) != status:
            self._client.update_run(mlflow_id, "RUNNING")
        if status != "running":
            end_time = (folder.read("status") or (rows[-1] if rows else {})).get("time", provenance["started"])
            self._client.set_terminated(mlflow_id, MLFLOW_STATUSES[outcome.status], int(end_time * 1000))
        reason = {"reason": outcome.reason} if outcome.reason or "reason" in tags else {}
        self._tag(key, {"status": status, **reason})

    def _copy_rows(self, key: str, rows: list[dict[str, Any]]) -> None:
        """Tag each batch with the number of rows copied so far, so that no outage or resume logs a metric twice."""
        mlflow_id, tags = self._mlflow_runs[key]
        rows_per_batch = max(1, (MAX_BATCH_METRICS - 1) // max((len(row["metrics"]) for row in rows), default=1))
        for start in range(int(tags.get("ablate.rows", 0)), len(rows), rows_per_batch):
            points = [
                Metric(mlflow_name(name), value, int(row["time"] * 1000), row["step"])
                for row in rows[start : start + rows_per_batch]
                for name, value in row["metrics"].items()
            ]
            copied = str(min(start + rows_per_batch, len(rows)))
            self._client.log_batch(mlflow_id, metrics=points, tags=[RunTag("ablate.rows", copied)])
            tags["ablate.rows"] = copied

    def _log_params_and_tags(
        self, key: str, run_id: str, variant: Variant, seed: int, provenance: dict[str, Any]
    ) -> None:
        params = [
            Param(mlflow_name(name), _truncate(value)) for name, value in {**variant.config, "seed": seed}.items()
        ]
        for start in range(0, len(params), MAX_BATCH_PARAMS):
            self._client.log_batch(self._mlflow_runs[key][0], params=params[start : start + MAX_BATCH_PARAMS])
        identity = {"ablate.run_id": run_id, "ablate.store": self._store, "arm": variant.arm}
        for other_key, (mlflow_id, tags) in self._mlflow_runs.items():
            if other_key != key and identity.items() <= tags.items() and tags.get("status") != "replaced":
                self._client.set_terminated(mlflow_id, "KILLED")
                self._tag(other_key, {"status": "replaced"})
        context = flatten(
            {"cell": variant.cell, **{part: provenance[part] for part in ("git", "versions", "hardware")}}
        )
        self._tag(key, {**identity, "cell": cell_label(variant.cell), "seed": seed, **context})

    def _create(self, key: str, name: str, started: float | None) -> None:
        start_time = None if started is None else int(started * 1000)
        run = self._client.create_run(self._experiment, start_time, {"ablate.key": key}, name[:MAX_NAME_LENGTH])
        self._mlflow_runs[key] = run.info.run_id, {}

    def _tag(self, key: str, values: dict[str, Any]) -> None:
        mlflow_id, tags = self._mlflow_runs[key]
        new_tags = {mlflow_name(name): _truncate(value) for name, value in values.items()}
        if changed := {name: value for name, value in new_tags.items() if tags.get(name) != value}:
            self._client.log_batch(mlflow_id, tags=[RunTag(name, value) for name, value in changed.items()])
            tags.update(changed)


def read_experiment(out: Path, name: str, metric: str) -> list[dict[str, Any]]:
    """Return each run's name, whether it finished, its parameters and tags, and the metric's value at each step."""
    if not users_tracking_uri() and not (out / DATABASE).exists():
        raise InputError(f"there is no {out / DATABASE}. Set MLFLOW_TRACKING_URI to your MLflow server or store.")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    try:
        client = MlflowClient(users_tracking_uri() or f"sqlite:///{(out / DATABASE).resolve()}")
        if (experiment := client.get_experiment_by_name(name)) is None:
            raise InputError(unknown("experiment", name, [entry.name for entry in client.search_experiments()]))
        runs = [run for run in _runs_of(client, experiment.experiment_id) if run.data.tags.get("status") != "replaced"]
        if (key := mlflow_name(metric)) not in (
            logged := {logged_key for run in runs for logged_key in run.data.metrics}
        ):
            raise InputError(f"{unknown('metric', metric, logged)} Choose the metric with --score.")
        return [
            {
                "name": f"{run.info.run_name} ({run.info.run_id})",
                "finished": run.info.status == "FINISHED",
                "running": run.info.status in ("RUNNING", "SCHEDULED"),
                "fields": run.data.tags | run.data.params,
                "history": {
                    point.step: point.value  # If a resume logged a step again, keep the last value.
                    for point in sorted(
                        client.get_metric_history(run.info.run_id, key), key=lambda point: point.timestamp
                    )
                },
            }
            for run in sorted(runs, key=lambda run: run.info.start_time or 0)
            if "ablate.report" not in run.data.tags
        ]
    except MlflowException as error:
        raise InputError(f"MLflow cannot be read: {str(error).splitlines()[0]}") from None


def _runs_of(client: MlflowClient, experiment: str) -> Iterator[Run]:
    page = client.search_runs([experiment])
    yield from page
    while page.token:
        page = client.search_runs([experiment], page_token=page.token)
        yield from page


def _truncate(value: object) -> str:
    text = show(value)
    return text if len(text) <= MAX_VALUE_LENGTH else text[: MAX_VALUE_LENGTH - 3] + "..."


def _local_store(out: Path) -> str:
    os.chdir(out)  # A relative URI avoids problems with `?` or `%` in the folder's name.
    if not Path(DATABASE).exists():
        # Create it under a temporary name, because a database whose creation is interrupted can never be opened.
        partial = Path(f".{DATABASE}.partial")
        for leftover in Path().glob(f"{partial}*"):
            leftover.unlink()
        MlflowClient(f"sqlite:///{partial}").search_experiments()
        partial.rename(DATABASE)
    follow_move(out)
    return f"sqlite:///{DATABASE}"


def serve(out: Path, sweep: str) -> None:
    """Copy runs every few seconds until standard input says `finish` or closes, then make one final pass."""
    replies = processes.claim_stdout()
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # The next pass is the retry.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    tracker, request = None, None
    lock, process_token = out / ".mlflow.lock", uuid.uuid4().hex

    def heartbeat() -> None:
        if request:
            print(file=replies)

    while True:
        error_message = None
        try:
            with files.locked(lock):
                # The tracker's cached state is stale if another process has written since.
                if tracker is None or lock.read_text() != process_token:
                    lock.write_text(process_token)
                    tracker = Tracker(out, sweep)
                tracker.copy_runs(heartbeat)
                if request:
                    tracker.copy_report()
        except Exception as error:  # No error here loses data, because the run folders hold everything.
            tracker, error_message = None, f"{type(error).__name__}: {error}"[:300]
        if request is not None:
            print(json.dumps(error_message), file=replies)
            return
        if select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            request = sys.stdin.readline()


def main(out: str, sweep: str) -> None:
    serve(Path(out), sweep)
    os._exit(0)  # Unloading MLflow is slow, and everything is committed.
