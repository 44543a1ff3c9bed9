"""Sweeps whose runs are the user's own program."""

import json
import os
import signal
import subprocess

import psutil
import pytest
from programs import ARMS, TRAINER, command_sweep, starts

import ablate
from support import ONE_ARM, cli, is_gone, running, stored_runs, wait_for, write

pytestmark = pytest.mark.usefixtures("no_mlflow")


def run(sweep, *overrides, seeds=1, **options):
    return ablate.run(sweep, overrides, seeds=seeds, out=sweep.parent / "runs", **options)


def only_run(folder):
    (run_folder,) = stored_runs(folder / "runs").values()
    return run_folder


def test_a_sweep_gets_a_verdict_and_is_then_cached(tmp_path):
    project = tmp_path / "my [project] $HOME"
    sweep = command_sweep(
        project, f"margin: 0.02\n{ARMS}", args=["a b; echo $HOME", '{"x": {seed}}'], env={"O": "{out}"}
    )
    report = run(sweep, seeds=3).report.with_suffix(".json")
    summary = json.loads(report.read_text())
    (comparison,) = summary["comparisons"]
    assert (comparison["verdict"], comparison["effect"], summary["traps"]) == (
        "helps",
        pytest.approx(0.1, abs=0.01),
        [],
    )
    assert [(cost["tokens"], cost["device_hours"] >= 15 / 3601) for cost in summary["costs"]] == [(None, True)] * 2
    for start in starts(project):
        seed, out = (word.partition("=")[2] for word in start["argv"][:2])
        assert (start["argv"][2:4], start["env"]["O"]) == (["a b; echo $HOME", f'{{"x": {seed}}}'], out)
        assert start["env"].get("PYTHONPATH") == os.environ.get("PYTHONPATH")
    assert len({start["env"]["O"] for start in starts(project)}) == 6
    run(sweep, seeds=3)
    assert (len(starts(project)), json.loads(report.read_text())["comparisons"]) == (6, [comparison])
    status = json.loads(cli("status", "--json", cwd=project).stdout)["sweeps"][0]["runs"][0]
    assert [status[key] for key in ("step", "steps", "reward", "entropy")] == [4, 4, 0.5, 0.96]
    with pytest.raises(ablate.InputError, match="Did you mean 'val/acc@1'"):
        run(command_sweep(project, metric="val/ac@1", args=["a b; echo $HOME", '{"x": {seed}}'], env={"O": "{out}"}))
    write(project / "train.py", TRAINER + "\n# edited")
    assert "Changed: the file train.py" in cli("plan", sweep, cwd=project).stdout
    for command in (["reproduce", status["id"]], ["export", status["id"], "x"], ["eval", "s"], ["screen", sweep]):
        done = cli(*command, cwd=project)
        assert (done.returncode, " a command" in done.stderr) == (2, True), done.stderr


def test_a_failed_program_shows_the_end_of_its_log_and_is_retried_from_nothing(tmp_path):
    sweep = command_sweep(tmp_path, ONE_ARM, args=["--fail_at=2"])
    done = cli("run", sweep, "--seeds", 1, cwd=tmp_path)
    assert (done.returncode, "ended with status 1" in done.stderr, "CUDA out of memory" in done.stderr) == (
        1,
        True,
        True,
    )
    assert "memory <b>" not in (tmp_path / "runs" / "s" / "report.html").read_text()
    run(sweep)
    assert only_run(tmp_path).log.read_text().count("step:0") == 1
    run(sweep, "command.resume=true")
    assert [start["left"] for start in starts(tmp_path)] == [[], [], ["weights"]]


def test_a_wrong_metric_or_log_fails_and_correcting_it_repeats_no_training(tmp_path):
    run(command_sweep(tmp_path, ONE_ARM, metric="accuracy"))
    outcome = only_run(tmp_path).outcome()
    assert (outcome.status, "It logged val/acc@1" in outcome.reason, "step:4" in outcome.reason) == (
        "failed",
        True,
        True,
    )
    sweep = command_sweep(tmp_path, ONE_ARM)
    run(sweep, "command.logs='{out}/absent.json'")
    assert "absent.json" in only_run(tmp_path).outcome().reason
    assert run(sweep).runs["score"].to_list() == [pytest.approx(0.5, abs=0.02)]
    assert len(starts(tmp_path)) == 1
    with pytest.raises(ablate.InputError, match="read from what it printed"):
        run(sweep, "command.logs='{out}'")
    run(sweep, rerun=True)
    assert len(starts(tmp_path)) == 2


def test_an_ignored_seed_an_ignored_change_and_a_hidden_crash_are_flagged(tmp_path):
    arms = "arms: {plain: {}, typo: {command.args: [--gane=1]}, short: {command.args: [--steps=2, --planned=4]}}"
    traps = run(command_sweep(tmp_path, arms, args=["--seed=7"]), seeds=2).traps
    found = set(zip(traps["arm"], traps["kind"], strict=True))
    assert {("plain", "identical_runs"), ("typo", "same_as_baseline")} < found
    assert {kind for arm, kind in found if arm == "short"} == {"identical_runs", "unequal_steps", "unfinished_runs"}


def test_a_run_that_blows_up_counts_as_diverged_as_it_does_for_compare_and_under_any_metric(tmp_path):
    arms = {
        "plain": [],
        "midway": ["--nan_at=7"],
        "at_once": ["--nan_at=1"],
        "stops": ["--nan_at=4", "--stop_at=4"],
        "crashes": ["--nan_at=4", "--fail_at=5"],
    }
    entries = f"arms: {json.dumps({arm: {'command.args': args} for arm, args in arms.items()})}"
    other = run(command_sweep(tmp_path, entries, metric="critic/score/mean", args=["--steps=8"]), arms=list(arms)[:4])
    assert other.runs["status"].to_list() == ["finished"] * 4 + ["pending"]
    runs = run(command_sweep(tmp_path, entries, args=["--steps=8"])).runs
    assert (runs["status"].to_list(), len(starts(tmp_path))) == (["finished"] + ["diverged"] * 4, 5)
    assert runs["score"].to_list() == pytest.approx([0.5, 0.3, 0.2, 0.2, 0.2], abs=0.02)
    logs = {row["arm"]: tmp_path / "runs" / "store" / row["id"] / "log.txt" for row in runs.to_dicts()}
    compared = ablate.compare(logs, score="val/acc@1", out=tmp_path / "runs").runs
    assert compared["score"].to_list() == pytest.approx(runs["score"].to_list())


def test_a_missing_program_or_gpu_is_refused_before_anything_runs(tmp_path):
    with pytest.raises(ablate.InputError, match=r"interpreter first, as in \[python, train.py\]"):
        run(command_sweep(tmp_path, run=["train.py", "{seed}"]))
    with pytest.raises(ablate.InputError, match="needs 999 of this machine's GPUs"):
        run(command_sweep(tmp_path, gpus=999))
    assert not (tmp_path / "runs").exists()


def test_runs_share_out_the_visible_gpus(tmp_path):
    smi = write(tmp_path / "bin" / "nvidia-smi", "#!/bin/sh\nseq 0 7\n")
    smi.chmod(0o755)
    variables = {"PATH": f"{smi.parent}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "2,3,6,7"}
    sweep = command_sweep(tmp_path, gpus=2, args=["--pause=0.2"])
    assert cli("run", sweep, "--seeds", 1, cwd=tmp_path, env=variables).returncode == 0
    expected = ["2,3", "6,7"] if ablate.machine.cores() > 1 else ["2,3", "2,3"]
    assert sorted(start["env"]["CUDA_VISIBLE_DEVICES"] for start in starts(tmp_path)) == expected


def test_looks_and_a_search_work_with_a_program(tmp_path):
    result = run(command_sweep(tmp_path, f"margin: 0.02\nseeds: {{looks: [4, 6]}}\n{ARMS}"), seeds=None)
    assert (result.comparisons["verdict"].to_list(), len(starts(tmp_path))) == (["helps"], 8)
    search = "search: {seeds: 1, parallel: 3, space: {command.options.--gain: [0.05, 0.2, 0.15, -0.2]}}"
    result = run(command_sweep(tmp_path, search), seeds=2)
    assert result.comparisons["effect"].to_list() == [pytest.approx(0.2, abs=0.02)]
    (trials,) = (each["trials"] for each in json.loads(result.report.with_suffix(".json").read_text())["searches"])
    assert [trial["state"] for trial in trials] == ["complete"] * 4  # The last is the worst, but had already ended.


@pytest.mark.kills
@pytest.mark.parametrize(
    ("hang", "stop"),
    [("stubborn", signal.SIGINT), ("long", signal.SIGTERM), ("long", signal.SIGKILL), ("briefly", None)],
)
def test_nothing_that_a_program_started_outlives_the_sweep(tmp_path, hang, stop):
    sweep = command_sweep(tmp_path, ONE_ARM, args=[f"--hang={hang}"])
    with running("run", sweep, "--seeds", 1, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        files = [tmp_path / "program", tmp_path / "daemon"]
        wait_for(lambda: all(file.exists() and file.read_text() for file in files), pause=0.01)
        started = [psutil.Process(int(file.read_text())) for file in files]
        if stop:
            wait_for(lambda: only_run(tmp_path).steps_done() == 4)  # The log is followed while the program runs.
            process.send_signal(stop)
        process.wait()
    if stop == signal.SIGKILL:
        wait_for(lambda: all(map(is_gone, started)))
    assert all(map(is_gone, started))
    assert only_run(tmp_path).outcome().status == ("pending" if stop else "finished")
