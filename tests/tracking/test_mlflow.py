"""Against real MLflow: its SQLite store, and its server."""

import os
import select
import urllib.request
from contextlib import closing, suppress
from socket import create_server

import psutil
import pytest
from mlflow import MlflowClient

from ablate.api import report
from ablate.records.run_folder import Outcome
from ablate.tracking.mirror import Mirror
from ablate.tracking.mlflow import Tracker, mlflow_name
from support import TWO_ARMS, free_port, plan_of, running, store_run, stored_sweep, wait_for, write


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """One folder for all the tests, because a new database takes seconds. Each test has its own sweep."""
    folder = tmp_path_factory.mktemp("out")
    report(stored_sweep(folder, "name: first\nseeds: [90]\n" + TWO_ARMS, {"plain": [], "centred": []}), folder)
    assert mirror(folder, "first") is None
    return folder


def mirror(out, sweep):
    with closing(Mirror(out, sweep)) as process:
        return process.finish()


def runs_in(client, sweep):
    experiment = client.get_experiment_by_name(sweep).experiment_id
    return [run for run in client.search_runs([experiment]) if "arm" in run.data.tags]


@pytest.fixture
def client(out, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{out / 'mlflow.db'}")
    return MlflowClient(f"sqlite:///{out / 'mlflow.db'}")


def test_awkward_names_long_parameters_and_large_batches_all_arrive(out, client):
    text = f"name: large\nseeds: [50]\nbase: {{data.system: {'x' * 9000}}}\narms: {{'<a>/../b': }}"
    manifest = plan_of(out, text).manifest
    manifest.save(out)
    store_run(out, manifest.runs()[0][2], {step: {"eval/pass@1": step, "a": 1, "b": 2} for step in range(700)})
    Tracker(out, "large").copy_runs(lambda: None)
    (run,) = runs_in(client, "large")
    history = client.get_metric_history(run.info.run_id, "eval/pass_at_1")
    assert sorted((point.step, point.value) for point in history) == [(step, step) for step in range(700)]
    assert (len(run.data.params["data.system"]), run.data.tags["arm"]) == (6000, "<a>/../b")


def test_progress_shows_while_a_run_is_going_and_nothing_is_copied_twice(out, client):
    manifest = plan_of(out, "name: live\nseeds: [60]\narms: {a: }").manifest
    manifest.save(out)
    folder = store_run(out, manifest.runs()[0][2], {0: {"m": 1}}, status="pending")

    def copied():
        Tracker(out, "live").copy_runs(lambda: None)
        return {
            run.info.status: sorted(point.value for point in client.get_metric_history(run.info.run_id, "m"))
            for run in runs_in(client, "live")
        }

    with folder.claim():
        assert copied() == {"RUNNING": [1]}
        folder.record_step(1, {"m": 2})
        assert copied() == {"RUNNING": [1, 2]}
        folder.end(Outcome("finished"))
    assert copied() == copied() == {"FINISHED": [1, 2]}
    store_run(out, folder.path.name, {0: {"m": 7}})
    assert copied() == {"KILLED": [1, 2], "FINISHED": [7]}


def test_a_server_that_was_down_catches_up_and_ablate_ui_serves_it_on_loopback(out, monkeypatch):
    report(stored_sweep(out, "name: outage\nseeds: 2\n" + TWO_ARMS, {"plain": [0.1, 0.2], "centred": [0.3, 0.4]}), out)
    port = free_port()
    address = f"http://127.0.0.1:{port}"

    def is_up():
        with suppress(OSError), urllib.request.urlopen(address) as page:
            return b"MLflow" in page.read()

    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", address)
        assert "127.0.0.1" in mirror(out, "outage")
    write(out / "bin" / "docker", "#!/bin/sh").chmod(0o755)
    docker = create_server(("127.0.0.1", 0))  # Stands in for Docker's socket.
    environment = {
        "PATH": f"{out / 'bin'}:{os.environ['PATH']}",
        "DOCKER_HOST": f"tcp://127.0.0.1:{docker.getsockname()[1]}",
    }
    with docker, running("ui", "--out", out, "--port", port, env=os.environ | environment) as server:
        wait_for(is_up)
        assert not select.select([docker], [], [], 0)[0]
        family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
        assert {socket.laddr.ip for member in family for socket in member.net_connections()} == {"127.0.0.1"}
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        assert mirror(out, "outage") is None
        scores = [run.data.metrics["eval/accuracy"] for run in runs_in(MlflowClient(address), "outage")]
    assert sorted(scores) == [0.1, 0.2, 0.3, 0.4]


@pytest.mark.parametrize(
    ("name", "mapped"), [("eval/pass@1", "eval/pass_at_1"), ("a(b)", "a_b_"), ("../x//y", "_/x/_/y")]
)
def test_names_are_mapped(name, mapped):
    assert mlflow_name(name) == mapped
