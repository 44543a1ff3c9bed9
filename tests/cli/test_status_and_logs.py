import io
import json
import subprocess
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablate.records.files import lines_backwards
from ablate.records.run_folder import Outcome, RunFolder
from support import TWO_ARMS, cli, plan_of, running, store_run


@pytest.fixture
def manifest(tmp_path):
    planned = plan_of(tmp_path, "seeds: 2\n" + TWO_ARMS, "train.steps=4").manifest
    planned.save(tmp_path)
    return planned


def test_status_shows_each_runs_id_and_its_last_reward_and_entropy(tmp_path, manifest):
    finished, failed, damaged, planned = (run_id for *_, run_id in manifest.runs())
    steps = {step: {"reward/raw": step / 8, "policy/entropy": 1 / step} for step in range(1, 5)}
    store_run(tmp_path, finished, {0: {}} | steps)
    store_run(tmp_path, failed, {0: {}, 1: steps[1]}).end(Outcome("failed", "Out of \x1b[2J memory."))
    store_run(tmp_path, damaged, {0: {}} | steps).record_step(5, steps[1])
    assert [" ".join(line.split()) for line in cli("status", "--out", tmp_path).stdout.splitlines()][:7] == [
        "sweep: 1 finished, 1 failed, 2 pending",
        "id run state step reward entropy",
        f"{finished} plain, seed 0 finished 4/4 0.500 0.250",
        f"{failed} centred, seed 0 failed 1/4 0.125 1.00",
        f"{damaged} plain, seed 1 pending 0/4",
        f"{planned} centred, seed 1 pending 0/4",
        rf"{failed}: Out of \x1b[2J memory.",
    ]
    runs = json.loads(cli("status", "--json", "--out", tmp_path).stdout)["sweeps"][0]["runs"]
    assert [(run["reward"], run["entropy"]) for run in runs] == [(0.5, 0.25), (0.125, 1), (None, None), (None, None)]
    assert runs[0].keys() >= {"id", "arm", "cell", "seed", "status", "reason", "running", "step", "steps"}


def test_status_of_another_trainers_run_gives_its_own_step_and_no_total(tmp_path, manifest):
    variants = [variant.model_copy(update={"evaluation_steps": [0]}) for variant in manifest.variants]
    manifest.model_copy(update={"variants": variants}).save(tmp_path)
    steps = {10: {"reward/raw": 0.2}, 20: {"reward/raw": 0.4}, 25: {"val/acc@1": 0.9}}
    folder = store_run(tmp_path, manifest.runs()[0][2], steps, "pending")
    with folder.claim(), (folder.path / "metrics.jsonl").open("a") as file:
        print('{"format_version": 1, "step": 3', end="", file=file, flush=True)
        _, heading, row, *_ = cli("status", "--out", tmp_path).stdout.splitlines()
    assert (heading.split()[-1], row.split()[-3:]) == ("reward", ["running", "25", "0.400"])


def logged_run(out, run_id, content):
    folder = store_run(out, run_id, {})
    folder.log.write_bytes(content)
    return folder


def test_a_log_is_printed_as_text_whatever_bytes_it_holds(tmp_path):
    logged_run(
        tmp_path, "abc1", b"\x1b[36m(pid=1)\x1b[0m caf\xc3\xa9\r\n1%\r2%\r\x1b]0;x\x07\x1b[2J\xc2\x9b\xff\n\na\tb"
    )
    lines = ["(pid=1) café", "1%", "2%", r"\x1b]0;x\x07\x1b[2J\x9b\xff", "", "a       b"]
    assert cli("logs", "ab", "--out", tmp_path).stdout.splitlines() == lines
    assert cli("logs", "ab", "--tail", 4, "--out", tmp_path).stdout.splitlines() == lines[-4:]


def test_the_logs_of_screens_other_ranks_and_early_failures_are_found(tmp_path):
    logged_run(tmp_path / "screens", "5c", b"a screen\n")
    folder = logged_run(tmp_path, "f0", b"no model\n")
    folder.end(Outcome("failed", "It cannot be loaded."))
    (folder.path / "rank-1-log.txt").write_text("rank 1\n")
    assert cli("logs", "5", "--out", tmp_path).stdout == "a screen\n"
    done = cli("logs", "f", "--rank", 1, "--out", tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "rank 1\n", "Run f0 failed. It cannot be loaded.\n")


def test_an_id_without_one_log_is_explained(tmp_path, manifest):
    for run_id in ("x1", "x2"):
        logged_run(tmp_path, run_id, b"")
    for arguments, message in [
        (["x"], "2 run ids start with 'x': x1, x2."),
        (["../y"], "no run id starts with '../y'"),
        ([manifest.runs()[0][2][:8]], "(plain, seed 0) has not started"),
        (["x1", "--rank", 3], "Only runs on Ray have a log for each rank."),
    ]:
        done = cli("logs", *arguments, "--out", tmp_path)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_follow_prints_lines_as_they_come_and_ends_with_the_run(tmp_path):
    folder = RunFolder(tmp_path, "abc")
    with ExitStack() as claim, ExitStack() as commands:
        claim.enter_context(folder.claim())
        folder.log.write_bytes(b"old\nfirst\nhalf of \xc3")
        arguments = ["logs", "abc", "-f", "-n", 2, "--out", tmp_path]
        command = commands.enter_context(running(*arguments, stdout=subprocess.PIPE, text=True))
        assert command.stdout.readline() == "first\n"
        with folder.log.open("ab") as log:
            log.write(b"\xa9\nlast")
        assert command.stdout.readline() == "half of é\n"
        folder.end(Outcome("finished"))
        claim.close()
        assert (command.stdout.read(), command.wait()) == ("last\n", 0)


@given(st.lists(st.sampled_from([b"\n", b"\r", b"\r\n", b"a", b"b" * (2**16 - 1), b"c" * 2**17]), max_size=8))
def test_lines_read_backwards_are_the_lines_read_forwards(pieces):
    content = b"".join(pieces)
    assert list(lines_backwards(io.BytesIO(content)))[::-1] == content.splitlines(keepends=True)
