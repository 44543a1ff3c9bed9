"""A run that is stuck says so, and one that needs no socket opens none."""

import json
import os
import time

import psutil
import pytest

from ablate.launch.stalls import stall_of
from support import ONE_ARM, cli, quick, running, store_run, stored_runs, wait_for, write

pytestmark = pytest.mark.usefixtures("no_mlflow")


@pytest.mark.parametrize(
    ("step_seconds", "quiet_seconds", "is_stalled"),
    [(1, 0, False), (1, 600, True), (600, 3000, False), (600, 7000, True)],
)
def test_silence_is_measured_against_the_runs_slowest_step(tmp_path, step_seconds, quiet_seconds, is_stalled):
    folder = store_run(
        tmp_path, "a", {0: {"time/eval": 1}, 1: {"time/step": step_seconds}, 2: {"time/step": 1}}, "pending"
    )
    os.utime(folder.path / "metrics.jsonl", (time.time() - quiet_seconds,) * 2)
    assert bool(stall_of(folder)) == is_stalled


@pytest.mark.parametrize("metrics", [{0: {}}, {0: {}, 1: {"time/step": 5}}])
def test_a_screen_that_is_trying_its_arms_is_not_stalled(tmp_path, metrics):
    folder = store_run(tmp_path, "a", metrics, "pending")
    folder.write("config", {"hashed": {"screen": [[0, 1], ["key"] * 30]}})
    os.utime(folder.path / "metrics.jsonl", (time.time() - 600,) * 2)
    assert stall_of(folder) is None


def test_a_stopped_rank_is_flagged_and_a_one_rank_run_listens_nowhere(tmp_path):
    def stalls():
        return [run["stalled"] for run in json.loads(cli("status", "--json", cwd=tmp_path).stdout)["sweeps"][0]["runs"]]

    write(tmp_path / "s.yaml", "seeds: 1\n" + ONE_ARM)
    with (
        (tmp_path / "log").open("w") as log,
        running("run", "s.yaml", *quick("train.steps=100000"), cwd=tmp_path, stderr=log) as command,
    ):
        (folder,) = wait_for(lambda: [run for run in stored_runs(tmp_path / "runs").values() if run.steps_done()])
        family = psutil.Process(command.pid).children(recursive=True)
        assert [socket for member in family for socket in member.net_connections()] == []
        assert stalls() == [None]
        (rank,) = psutil.Process(int((folder.path / ".process").read_text().split()[1])).children()
        rank.suspend()
        assert stalls() == [f"its process {rank.pid} is stopped"]
        assert "s: 1 stalled" in cli("status", cwd=tmp_path).stdout
        wait_for(lambda: "only, seed 0: stalled, its process" in (tmp_path / "log").read_text())
