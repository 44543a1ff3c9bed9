"""Against real MLflow: its SQLite store, and its server."""

import os
import re
import select
import urllib.request
from contextlib import closing, suppress
from importlib.metadata import entry_points
from socket import create_server
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mlflow import MlflowClient
from mlflow.utils.validation import _validate_metric

from ablate.api import report
from ablate.cli.ui import serve
from ablate.errors import InputError
from ablate.records.run_folder import Outcome
from ablate.tracking.copier import copy_runs
from ablate.tracking.mirror import Mirror
from ablate.tracking.mlflow import MlflowTracker, distinct_names, mlflow_name, read_experiment
from support import (
    A_COMMAND,
    TWO_ARMS,
    free_port,
    plan_of,
    rewrite_metrics,
    running,
    store_run,
    stored_sweep,
    wait_for,
    write,
)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """One folder for all the tests, because a new database takes seconds. Each test has its own sweep."""
    folder = tmp_path_factory.mktemp("out")
    report(stored_sweep(folder, "name: first\nseeds: [90]\n" + TWO_ARMS, {"plain": [], "centred": []}), folder)
    assert mirror(folder, "first") is None
    return folder


def mirror(out, sweep):
    with closing(Mirror("mlflow", out, sweep)) as process:
        process.request_finish()
        return process.wait()


def copy(out, sweep):
    tracker = MlflowTracker(out, sweep)
    tracker.connect()
    copy_runs(tracker)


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
    copy(out, "large")
    (run,) = runs_in(client, "large")
    history = client.get_metric_history(run.info.run_id, "eval/pass_at_1")
    assert sorted((point.step, point.value) for point in history) == [(step, step) for step in range(700)]
    assert (len(run.data.params["data.system"]), run.data.tags["arm"]) == (6000, "<a>/../b")


def test_progress_shows_while_a_run_is_going_and_nothing_is_copied_twice(out, client):
    manifest = plan_of(out, "name: live\nseeds: [60]\narms: {a: }").manifest
    manifest.save(out)
    folder = store_run(out, manifest.runs()[0][2], {0: {"m": 1}}, status="pending")

    def copied():
        copy(out, "live")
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


def test_another_trainers_rewritten_metrics_end_up_exact_and_under_distinct_names(out, client):
    manifest = plan_of(out, A_COMMAND + "name: command\nseeds: [70]\narms: {a: }").manifest
    manifest.save(out)
    folder = store_run(out, manifest.runs()[0][2], {}, "pending")

    def copied(metrics_by_step):
        rewrite_metrics(folder, metrics_by_step)
        if 40 in metrics_by_step:
            folder.end(Outcome("finished"))
        copy(out, "command")
        return {
            run.data.tags["status"]: sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, "m"))
            for run in runs_in(client, "command")
        }

    with folder.claim():
        assert copied({10: {"m": 1}, 20: {"m": 2}}) == {"running": [(10, 1)]}
        assert copied({10: {"m": 5}, 20: {"m": 6}, 30: {"m": 7}}) == {"running": [(10, 1), (20, 6)]}
    final = {10: {"m": 5, "acc@1": 0.1}, 20: {"m": 6}, 40: {"acc@1": 0.2, "acc_at_1": 0.9}}
    assert copied(final) == copied(final) == {"replaced": [(10, 1), (20, 6)], "finished": [(10, 5), (20, 6)]}
    histories = [read_experiment(out, "command", name)[0]["history"] for name in ("acc@1", "acc_at_1")]
    assert histories == [{10: 0.1, 40: 0.2}, {40: 0.9}]


@pytest.fixture(scope="module")
def ui(out):
    """`ablate ui`, with a stand-in for Docker's socket."""
    report(stored_sweep(out, "name: last\nseeds: [80]\n" + TWO_ARMS, {"plain": [0] * 81, "centred": []}), out)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{out / 'mlflow.db'}")
        copy(out, "last")
    write(out / "bin" / "docker", "#!/bin/sh").chmod(0o755)
    docker, port = create_server(("127.0.0.1", 0)), free_port()
    address = f"http://127.0.0.1:{port}"
    environment = {
        "PATH": f"{out / 'bin'}:{os.environ['PATH']}",
        "HOME": str(out),
        "TMPDIR": str(out),
        "DOCKER_HOST": f"tcp://127.0.0.1:{docker.getsockname()[1]}",
    }

    def is_up():
        assert server.poll() is None
        with suppress(OSError), urllib.request.urlopen(address) as page:
            return b"MLflow" in page.read()

    with docker, running("ui", "--out", out, "--port", port, env=os.environ | environment) as server:
        wait_for(is_up)
        yield SimpleNamespace(address=address, process=psutil.Process(server.pid), docker=docker)


def test_the_ui_opens_on_the_last_sweeps_runs_and_a_click_on_another_sweep_leads_to_its_runs(ui, browser):
    assert entry_points(group="mlflow.app", name="ablate"), "The installed ablate is out of date: run `make install`."
    page = browser.new_page()
    page.set_default_timeout(300_000)
    # MLflow's assistant would make the server look for language models on this machine.
    page.route(lambda url: not url.startswith(ui.address) or "/assistant/" in url, lambda route: route.abort())
    page.goto(ui.address)
    page.get_by_role("link", name="plain, seed 80").wait_for()
    page.get_by_role("link", name="Experiments", exact=True).first.click()
    page.get_by_role("link", name="first", exact=True).click()
    page.wait_for_url(re.compile(r"#/experiments/\d+/\w+"))
    assert "/runs" in page.url
    page.get_by_role("link", name="report", exact=True).wait_for()


def test_the_ui_listens_on_loopback_and_leaves_docker_alone(ui):
    assert not select.select([ui.docker], [], [], 0)[0]
    family = [ui.process, *ui.process.children(recursive=True)]
    assert {socket.laddr.ip for member in family for socket in member.net_connections()} == {"127.0.0.1"}


def test_the_ui_refuses_an_unknown_sweep_and_a_damaged_store(out, tmp_path):
    with create_server(("127.0.0.1", 0)) as taken:  # So that a missed error cannot start a server in this process.
        with pytest.raises(InputError, match="Did you mean 'first'"):
            serve(out, "frist", taken.getsockname()[1])
        write(tmp_path / "mlflow.db", "this is not a database")
        with pytest.raises(InputError, match=r"cannot open .*mlflow\.db: file is not a database"):
            serve(tmp_path, None, taken.getsockname()[1])


def test_a_server_that_was_down_catches_up(out, ui, monkeypatch):
    report(stored_sweep(out, "name: outage\nseeds: 2\n" + TWO_ARMS, {"plain": [0.1, 0.2], "centred": [0.3, 0.4]}), out)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    assert "127.0.0.1" in mirror(out, "outage")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", ui.address)
    assert mirror(out, "outage") is None
    scores = [run.data.metrics["eval/accuracy"] for run in runs_in(MlflowClient(ui.address), "outage")]
    assert sorted(scores) == [0.1, 0.2, 0.3, 0.4]


@pytest.mark.parametrize(
    ("name", "mapped"), [("eval/pass@1", "eval/pass_at_1"), ("a(b)", "a_b_"), ("../x//y", "_/x/_/y")]
)
def test_names_are_mapped(name, mapped):
    assert mlflow_name(name) == mapped


@given(st.text() | st.text("./a@ "))
@example("..loss")
@example("a//" * 100)
def test_mlflow_accepts_every_mapped_name(name):
    """One refused name would stop the copy of the whole sweep."""
    _validate_metric(mlflow_name(name), 1.0, 0, 0)
    assert len(mlflow_name(name)) <= 250


def test_names_that_would_be_spelled_alike_stay_apart_and_earlier_ones_keep_their_spelling():
    first = ["a(b)", "a_b_", "x" * 300]
    earlier, later = distinct_names([first]), distinct_names([first, ["a[b]", "x" * 301]])
    assert (earlier["a_b_"], len(set(later.values()))) == ("a_b_", 5)
    assert earlier.items() <= later.items()
    assert all(mlflow_name(name) == name for name in later.values())
