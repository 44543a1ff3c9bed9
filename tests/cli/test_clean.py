import json
import os
import pty
import subprocess
from contextlib import contextmanager

import pytest

from ablate.records.cleanup import Selection, Survey, delete
from ablate.records.run_folder import RunFolder
from support import TWO_ARMS, cli, plan_of, running, store_run, write


def stored(out, run_id, *large_folders, status="finished", **record):
    """A run with a file of 1,000 bytes in each of `large_folders`."""
    with RunFolder(out, run_id).claim():
        RunFolder(out, run_id).write("config", {"seed": 0, "config": {}, "hashed": {}, **record})
    folder = store_run(out, run_id, {0: {"eval/accuracy": 0.5}}, status)
    for name in large_folders:
        write(folder.path / name / "data", "x" * 1000)
    return folder


def planned(out, text, *overrides):
    manifest = plan_of(out, f"seeds: 1\n{text}", *overrides).manifest
    manifest.save(out)
    return [run_id for *_, run_id in manifest.runs()]


def offered(out, **selection):
    items = Survey(out, Selection(**selection)).items()
    return {(item.folder.path.name, item.path.name) for item in items if not item.kept_because}


def contents(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


@contextmanager
def asked(out):
    """`ablate clean` on a terminal, once it has shown its offer. Yields a function that answers it."""
    keyboard, terminal = pty.openpty()
    pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with os.fdopen(keyboard, "w") as keys, running("clean", "--out", out, **pipes) as command:
        os.close(terminal)
        assert command.stderr.read(14) == "Delete? [y/N] "

        def answer(text):
            print(text, file=keys, flush=True)
            return command.stdout.read() + command.stderr.read()

        yield answer


def test_nothing_is_deleted_without_a_yes(tmp_path):
    stored(tmp_path, "a", "checkpoint/final", "checkpoint/step-4")
    before = contents(tmp_path)
    with asked(tmp_path) as answer:
        assert "This would free 2.0 kB." in answer("")
    with running("clean", "--out", tmp_path, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as command:
        assert b"Pass --yes" in command.communicate(b"yes\n")[1]
        assert command.returncode == 2
    assert cli("clean", "--yes", "--dry-run", "--out", tmp_path).returncode == 0
    assert contents(tmp_path) == before


def test_a_yes_deletes_what_was_shown_unless_its_run_has_started_since(tmp_path):
    idle, restarted = (stored(tmp_path, run_id, "checkpoint/final") for run_id in "ab")
    with asked(tmp_path) as answer, restarted.claim():
        later = stored(tmp_path, "c", "checkpoint/final")
        assert "Freed 1.0 kB.\nKept 1.0 kB, because" in answer("y")
    assert [folder.final_weights.exists() for folder in (idle, restarted, later)] == [False, True, True]


def test_records_survive_the_most_thorough_clean_and_the_freed_bytes_add_up(tmp_path):
    large = ("checkpoint/final", "checkpoint/step-2", "checkpoint/.partial-step", "output/global_step_5", ".trash-1")
    folders = [stored(tmp_path, status, *large, status=status) for status in ("finished", "failed", "pending")]
    before = contents(tmp_path)
    done = json.loads(cli("clean", "--outputs", "--unfinished", "--yes", "--json", "--out", tmp_path).stdout)
    assert contents(tmp_path) == {path: content for path, content in before.items() if path.name != "data"}
    assert (done["freed_bytes"], {item["deleted"] for item in done["items"]}) == (15_000, {True})
    assert [folder.outcome().status for folder in folders] == ["finished", "failed", "pending"]


def test_resume_points_and_a_trainers_own_files_go_only_when_asked_for(tmp_path):
    stored(tmp_path, "done", "checkpoint/final", "output", config={"command": {"run": ["train"]}, "seed": 0})
    stored(tmp_path, "failed", "checkpoint/step-2", "checkpoint/.partial-final", "output", status="failed")
    usual = {("done", "final"), ("failed", ".partial-final")}
    assert offered(tmp_path) == usual
    assert offered(tmp_path, weights=False) == {("failed", ".partial-final")}
    assert offered(tmp_path, outputs=True) == usual | {("done", "output")}
    assert offered(tmp_path, unfinished=True) == usual | {("failed", "step-2")}


def test_a_running_run_is_never_touched(tmp_path):
    folder = stored(tmp_path, "a", "checkpoint/.partial-step", "checkpoint/step-1", "output", status="pending")
    everything = Selection(unfinished=True, outputs=True)
    items, before = Survey(tmp_path, everything).items(), contents(tmp_path)
    with folder.claim():
        assert offered(tmp_path, **vars(everything)) == set()
        assert list(map(delete, items)) == [False] * 3
    assert contents(tmp_path) == before


def test_a_named_sweep_spares_the_runs_that_it_shares_and_unused_spares_all_that_are_named(tmp_path):
    shared, own = planned(tmp_path, "name: one\n" + TWO_ARMS)
    assert planned(tmp_path, "name: other\narms: {plain: }") == [shared]
    for run_id in (shared, own, "old"):
        stored(tmp_path, run_id, "checkpoint/final")
    assert offered(tmp_path, sweep="one") == {(own, "final")}
    assert offered(tmp_path, unused=True) == {("old", "final")}
    assert len(offered(tmp_path)) == 3


def test_checkpoints_stay_while_another_run_may_continue_from_them(tmp_path):
    run_ids = planned(tmp_path, "branch_at: 2\n" + TWO_ARMS, "train.steps=8")
    stored(tmp_path, "trunk", "checkpoint/step-2", hashed={"stop": 2})
    stored(tmp_path, "shorter", "checkpoint/step-4")
    stored(tmp_path, run_ids[0])
    assert offered(tmp_path) == set()
    stored(tmp_path, run_ids[1])
    with RunFolder(tmp_path / "screens", "screen").claim():
        assert offered(tmp_path) == set()
    assert offered(tmp_path) == {("trunk", "step-2"), ("shorter", "step-4")}
    assert offered(tmp_path, sweep="sweep") == {("trunk", "step-2")}


def test_weights_stay_if_another_run_started_from_them_or_an_evaluation_waits_for_them(tmp_path):
    (evaluated,) = planned(tmp_path, "name: s\narms: {a: }")
    (evaluation,) = planned(tmp_path, "name: s-eval\narms: {a: }", "train.steps=1")
    stored(tmp_path, evaluated, "checkpoint/final")
    base = stored(tmp_path, "base", "checkpoint/final")
    stored(tmp_path, "tuned", config={"model": {"path": str(base.final_weights)}})
    assert offered(tmp_path) == set()
    stored(tmp_path, evaluation)
    assert offered(tmp_path) == {(evaluated, "final")}


@pytest.mark.parametrize(
    "link", ["store", "store/a", "store/a/checkpoint", "store/a/checkpoint/final", "store/a/output/x"]
)
def test_symbolic_links_are_not_followed(tmp_path, link):
    out, outside = tmp_path / "runs", tmp_path / "outside"
    stored(out, "a", "checkpoint/final", "output/x")
    (out / link).rename(outside)
    (out / link).symlink_to(outside)
    before = contents(outside)
    done = json.loads(cli("clean", "--outputs", "--yes", "--json", "--out", out).stdout)
    assert contents(outside) == before
    assert done["freed_bytes"] == (0 if link in ("store", "store/a") else 1000)
