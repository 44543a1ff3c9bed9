"""TensorBoard's copies are read with its own reader. W&B runs offline, and its files are decoded."""

import json
import struct
import sys
from contextlib import closing

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from ablate.records.run_folder import Outcome
from ablate.tracking.copier import copy_runs
from ablate.tracking.mirror import enabled_trackers, mirrored
from ablate.tracking.tensorboard import TensorBoardTracker
from support import A_COMMAND, TWO_ARMS, plan_of, rewrite_metrics, store_run, wait_for, write

pytestmark = pytest.mark.usefixtures("no_mlflow")


def planned(out, text):
    manifest = plan_of(out, f"name: s\nseeds: 1\n{text}").manifest
    manifest.save(out)
    return [run_id for *_, run_id in manifest.runs()]


def scalars(out, tag):
    """By the name that TensorBoard shows for each run."""
    readers = {folder.name: EventAccumulator(str(folder)).Reload() for folder in (out / "s/tensorboard").iterdir()}
    return {name: [(event.step, event.value) for event in reader.Scalars(tag)] for name, reader in readers.items()}


def wandb_records(path):
    """W&B's file is a LevelDB log after a header of 7 bytes: blocks of 32 KiB, in which records may be split."""
    content, position, record = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        length, kind = struct.unpack_from("<HB", content, position + 4)
        record += content[position + 7 : (position := position + 7 + length)]
        if kind in (1, 4):  # A whole record, or its last part.
            yield Record.FromString(record)
            record = b""
        position += left if (left := -position % 2**15) < 7 else 0


def wandb_runs(out):
    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    runs = []
    for records in (list(wandb_records(path)) for path in out.glob("s/wandb/offline-run-*/*.wandb")):
        run = next(record.run for record in records if record.HasField("run"))
        runs.append(
            {
                "place": (run.project, run.run_group, run.display_name),
                "config": values(run.config.update),
                "history": [values(record.history.item) for record in records if record.HasField("history")],
                "summary": values(item for record in records for item in record.summary.update),
                "exit_code": next(record.exit.exit_code for record in records if record.HasField("exit")),
            }
        )
    return sorted(runs, key=lambda run: run["place"])


def test_only_mlflow_is_on_unless_asked(monkeypatch):
    for name in ("MLFLOW", "TENSORBOARD", "WANDB"):
        monkeypatch.delenv(f"ABLATE_{name}")
    assert enabled_trackers() == ["mlflow"]


def test_both_get_every_run_once_however_often_the_sweep_is_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ABLATE_TENSORBOARD", "on")
    monkeypatch.setenv("ABLATE_WANDB", "on")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "RUN_ID": "from-a-trainer"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.delenv("WANDB_PROJECT", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    plain, centred = planned(tmp_path, TWO_ARMS)
    folder = store_run(tmp_path, plain, {0: {"acc@1": 0.25}, 10: {"acc@1": 0.5}})
    crashed = store_run(tmp_path, centred, {7: {"acc@1": 0.75, "val/a.b (c)": 1e300}}, "pending")
    crashed.end(Outcome("failed", "It ended with status 3."))
    for _ in range(2):
        with mirrored(tmp_path, "s"):
            pass
    assert capsys.readouterr().err == ""
    assert scalars(tmp_path, "acc@1") == {
        f"plain, seed 0 ({plain[:8]})": [(0, 0.25), (10, 0.5)],
        f"centred, seed 0 ({centred[:8]})": [(7, 0.75)],
    }
    failed, finished = wandb_runs(tmp_path)
    assert (finished["place"], finished["exit_code"]) == (("s", "plain", "plain, seed 0"), 0)
    assert [(row["_step"], row["acc@1"], row["_timestamp"]) for row in finished["history"]] == [
        (row["step"], row["metrics"]["acc@1"], row["time"]) for row in folder.rows("metrics")
    ]
    assert {"ablate.run_id": plain, "arm": "plain", "seed": 0}.items() <= finished["config"].items()
    assert (failed["exit_code"], failed["summary"]["ablate.status"]) == (1, "failed")
    assert [(row["_step"], row["val/a.b (c)"]) for row in failed["history"]] == [(7, 1e300)]


def test_a_live_run_shows_at_once_and_survives_a_second_command_an_interruption_and_a_rerun(tmp_path):
    (run_id,) = planned(tmp_path, "arms: {'../a': }")
    folder = store_run(tmp_path, run_id, {0: {"m": 1}}, "pending")

    def copied(tracker):
        copy_runs(tracker)
        (history,) = scalars(tmp_path, "m").values()
        return [value for _, value in history]

    later = TensorBoardTracker(tmp_path, "s")
    with folder.claim(), closing(TensorBoardTracker(tmp_path, "s")) as first:
        assert copied(first) == [1]
        folder.record_step(1, {"m": 2})
        assert (copied(later), copied(first)) == ([1], [1, 2])
    folder.record_step(2, {"m": 3})
    assert copied(later) == [1, 2, 3]
    with folder.claim():
        assert copied(later) == [1, 2, 3]
        folder.record_step(3, {"m": 4})
        assert copied(later) == [1, 2, 3, 4]
    store_run(tmp_path, run_id, {0: {"m": 7}})
    assert copied(later) == [7]


def test_rows_that_another_trainers_log_changed_are_corrected_when_the_run_ends(tmp_path):
    (run_id,) = planned(tmp_path, A_COMMAND + "arms: {a: }")
    folder, tracker = store_run(tmp_path, run_id, {}, "pending"), TensorBoardTracker(tmp_path, "s")
    with folder.claim():
        rewrite_metrics(folder, {5: {"m": 1}, 10: {"m": 2}})
        copy_runs(tracker)
        assert [*scalars(tmp_path, "m").values()] == [[(5, 1)]]
        rewrite_metrics(folder, {5: {"m": 3}, 10: {"m": 4}})
        folder.end(Outcome("finished"))
    copy_runs(tracker)
    assert [*scalars(tmp_path, "m").values()] == [[(5, 3), (10, 4)]]


def test_a_failing_tracker_is_reported_during_the_sweep_and_catches_up_later(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ABLATE_TENSORBOARD", "on")
    store_run(tmp_path, *planned(tmp_path, "arms: {a: }"), {0: {"m": 1}})
    obstacle = write(tmp_path / "s" / "tensorboard", "a file where the folder should be")
    with mirrored(tmp_path, "s"):
        wait_for(lambda: "Copying to TensorBoard failed (NotADirectoryError" in capsys.readouterr().err)
    assert "TensorBoard is out of date (NotADirectoryError" in capsys.readouterr().err
    obstacle.unlink()
    with mirrored(tmp_path, "s"):
        pass
    assert [*scalars(tmp_path, "m").values()] == [[(0, 1)]]


def test_a_missing_package_is_reported_before_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ABLATE_WANDB", "on")
    (tmp_path / "wandb").mkdir()  # As any earlier use of W&B leaves in a project.
    monkeypatch.delitem(sys.modules, "wandb")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with mirrored(tmp_path, "s"):
        assert "Nothing is copied to W&B, because it is not installed" in capsys.readouterr().err
    assert capsys.readouterr().err == ""
