"""Copies a sweep's run folders to MLflow, reads MLflow experiments, and adapts MLflow's web page.

This is the only module that imports MLflow. Tags on each MLflow run record how much of it has been copied, so a later
pass can catch up after an outage.
"""

import hashlib
import os
import re
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, entities
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from ablate.digests import short_hash
from ablate.errors import InputError, unknown
from ablate.records.manifest import FILE, REPORT_HTML, REPORT_JSON, show, stored_manifests
from ablate.records.run_folder import Status
from ablate.tracking.copier import serve
from ablate.tracking.mlflow_store import ARTIFACTS, DATABASE, START_SCRIPT_VARIABLE, follow_move, users_tracking_uri
from ablate.tracking.tracker import Copied, Row, Run, Tracker

MAX_BATCH_PARAMS, MAX_VALUE_LENGTH, MAX_NAME_LENGTH = 100, 6000, 250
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
    path = re.sub(r"^\.\.", "_.", "/".join(part if part.strip(".") else "_" for part in parts))
    return path if len(path) <= MAX_NAME_LENGTH else f"{path[: MAX_NAME_LENGTH - 1]}_"


def distinct_names(groups: Iterable[Iterable[str]]) -> dict[str, str]:
    """Map names to MLflow's spelling. If several have the same one, the name in the earliest group keeps it."""
    spellings: dict[str, str] = {}
    for group in groups:
        new_names = [name for name in group if name not in spellings]
        for name in sorted(new_names, key=lambda name: mlflow_name(name) != name):
            is_taken = mlflow_name(name) in spellings.values()
            spellings[name] = _hashed_name(name) if is_taken else mlflow_name(name)
    return spellings


def _hashed_name(name: str) -> str:
    return f"{mlflow_name(name)[: MAX_NAME_LENGTH - 7]}_{short_hash(name)[:6]}"


class MlflowTracker(Tracker):
    name = "mlflow"

    def connect(self) -> None:
        # Other people may log the same sweep to the same server. This id keeps us from changing their runs.
        self._store = hashlib.sha256(f"{socket.gethostname()}:{self.out}".encode()).hexdigest()[:16]
        self._client = MlflowClient(users_tracking_uri() or _local_store(self.out))
        if experiment := self._client.get_experiment_by_name(self.sweep):
            self._experiment = experiment.experiment_id
        else:
            artifacts = None if users_tracking_uri() else (self.out / ARTIFACTS).as_uri()
            self._experiment = self._client.create_experiment(self.sweep, artifacts)
        self._mlflow_runs: dict[str, tuple[str, dict[str, str]]] = {
            run.data.tags.get("ablate.key", ""): (run.info.run_id, run.data.tags)
            for run in _runs_of(self._client, self._experiment)
        }
        if not users_tracking_uri():  # The store in `out` is ours alone, even if the folder has moved.
            known = [tags["ablate.store"] for _, tags in self._mlflow_runs.values() if "ablate.store" in tags]
            self._store = known[0] if known else self._store

    def copied(self, run: Run) -> Copied | None:
        _, tags = self._mlflow_runs.get(run.key, ("", {}))
        if "status" not in tags:
            return None
        return Copied(tags["status"], int(tags.get("ablate.rows", 0)), tags.get("ablate.digest", ""))

    def start(self, run: Run) -> None:
        if self.copied(run):  # Free its key. The loop below then marks it as replaced.
            old_key = f"{run.key}:{self._mlflow_runs[run.key][0]}"
            self._tag(run.key, {"ablate.key": old_key})
            self._mlflow_runs[old_key] = self._mlflow_runs.pop(run.key)
        if run.key not in self._mlflow_runs:
            self._create(run.key, run.label, run.provenance["started"])
        names = distinct_names([run.parameters])
        params = [Param(names[name], _truncate(value)) for name, value in run.parameters.items()]
        for start in range(0, len(params), MAX_BATCH_PARAMS):
            self._client.log_batch(self._mlflow_runs[run.key][0], params=params[start : start + MAX_BATCH_PARAMS])
        identity = {"ablate.run_id": run.id, "ablate.store": self._store, "arm": run.variant.arm}
        for other_key, (mlflow_id, tags) in self._mlflow_runs.items():
            if other_key != run.key and identity.items() <= tags.items() and tags.get("status") != "replaced":
                self._client.set_terminated(mlflow_id, "KILLED")
                self._tag(other_key, {"status": "replaced"})
        self._tag(run.key, run.context | identity | {"status": "running"})

    def add_rows(self, run: Run, rows: list[Row], copied: Copied) -> None:
        """The batch carries the tags that record progress, so that no outage or resume logs a metric twice."""
        mlflow_id, tags = self._mlflow_runs[run.key]
        names = distinct_names(run.metric_names)
        points = [
            Metric(names[name], value, int(row["time"] * 1000), row["step"])
            for row in rows
            for name, value in row["metrics"].items()
        ]
        progress = {"ablate.rows": str(copied.rows)} | ({"ablate.digest": copied.digest} if copied.digest else {})
        self._client.log_batch(mlflow_id, metrics=points, tags=[RunTag(*tag) for tag in progress.items()])
        tags.update(progress)

    def set_status(self, run: Run) -> None:
        mlflow_id, tags = self._mlflow_runs[run.key]
        if run.status == "running":
            self._client.update_run(mlflow_id, "RUNNING")
        else:
            last_record = run.folder.read("status") or (run.rows[-1] if run.rows else {})
            end_time = last_record.get("time", run.provenance["started"])
            self._client.set_terminated(mlflow_id, MLFLOW_STATUSES[run.status], int(end_time * 1000))
        reason = {"reason": run.reason} if run.reason or "reason" in tags else {}
        self._tag(run.key, {"status": run.status, **reason})

    def add_report(self) -> None:
        folder = self.out / self.sweep
        digest = hashlib.sha256((folder / REPORT_HTML).read_bytes()).hexdigest()
        key = f"report:{self._store}"
        if key not in self._mlflow_runs:
            self._create(key, "report", None)
        mlflow_id, tags = self._mlflow_runs[key]
        if tags.get("ablate.report") != digest:
            for name in (REPORT_HTML, REPORT_JSON):
                self._client.log_artifact(mlflow_id, str(folder / name))
            self._client.set_terminated(mlflow_id)
            (manifest,) = stored_manifests(self.out, self.sweep, FILE)
            self._tag(key, {"ablate.report": digest, "mlflow.note.content": manifest.question})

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
        logged = {key for run in runs for key in run.data.metrics}
        if (key := _hashed_name(metric)) not in logged and (key := mlflow_name(metric)) not in logged:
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


def _runs_of(client: MlflowClient, experiment: str) -> Iterator[entities.Run]:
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


def web_app() -> Any:
    """MLflow's own server, with one script added to its page. `mlflow server --app-name ablate` calls this."""
    from flask import request
    from mlflow.server import app, fastapi_app

    @app.before_request
    def index_page() -> str | None:
        if request.path != "/":
            return None
        page = Path(app.static_folder or "", "index.html").read_text(encoding="utf-8")
        return page.replace("<head>", f"<head><script>{os.environ.get(START_SCRIPT_VARIABLE, '')}</script>", 1)

    return fastapi_app.app


def main(out: str, sweep: str) -> None:
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # The next pass is the retry.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    serve(MlflowTracker, out, sweep)
