"""Each kind of log, and the ways in which real ones are untidy."""

import json

import pytest

from ablate.errors import InputError
from ablate.trainer_logs import NoMetricsError, in_our_names, likely_scores, read_logs

RAY = "\x1b[36m(TaskRunner pid=41)\x1b[0m "


def read(path, text=None, **options):
    if text is not None:
        path.write_bytes(text.encode() if isinstance(text, str) else text)
    (log,) = read_logs(path, **options)
    return log


def state(*rows, max_steps=4):
    return json.dumps({"global_step": rows[-1]["step"], "log_history": rows, "max_steps": max_steps}, indent=2)


def test_verl_lines_are_found_among_other_output(tmp_path):
    log = read(
        tmp_path / "run.log",
        f"{RAY}Total training steps: 3\n"
        f"{RAY}step:0 - val-core/a b/acc/mean@1:np.float64(0.25)\n"
        "(Worker pid=7) global_step:9 - not/ours:1\n"
        f"\rTraining Progress:  33%|███| 1/3 [00:01<00:02]{RAY}step:1 - actor/lr(1e-4):0.010 - actor/pg_loss:-1e-05\r\n"
        f"{RAY}step:2 - actor/lr(1e-4):0.020 - actor/pg_loss:np.float32(-0.5)\x1b[32m [repeated 2x across cluster]\n"
        f"{RAY}step:3 - actor/lr(1e-4):0.030 - actor/pg_loss:nan\n",
    )
    assert log.series == {
        "val-core/a b/acc/mean@1": {0: 0.25},
        "actor/lr(1e-4)": {1: 0.01, 2: 0.02, 3: 0.03},
        "actor/pg_loss": {1: -1e-5, 2: -0.5},
    }
    assert (log.planned_steps, log.last_step, log.ends_non_finite, log.notes) == (3, 3, {"actor/pg_loss"}, ())


@pytest.mark.parametrize("other", ["(Worker pid=7) loading\n", "\r 10%|█| 1/10\n", "2026-01-01 INFO ready\n", "\n"])
def test_a_value_that_other_output_cuts_in_two_is_left_out(tmp_path, other):
    text = f"step:1 - a/x:1 - a/y:0.25 - a/z:3\nstep:2 - a/x:4 - a/y:0.7{other}5 - a/z:6\n"
    log = read(tmp_path / "run.log", text)
    assert log.series == {"a/x": {1: 1, 2: 4}, "a/y": {1: 0.25}, "a/z": {1: 3, 2: 6}}
    assert log.notes == ("Lines that are cut off or broken by other output: 1.",)


def test_a_json_line_may_be_flat_nested_or_cut_off(tmp_path):
    rows = [{"step": 1, "data": {"a/x": 1}}, {"global_step": 2.0, "a": {"x": 2}, "text": "1", "flag": True}]
    log = read(tmp_path / "run.jsonl", "".join(json.dumps(row) + "\n" for row in rows) + '{"step": 3, "a/x": 0.')
    assert log.series == {"a/x": {1: 1, 2: 2}}


def test_a_trl_folder_is_read_from_its_latest_state(tmp_path):
    rows = [{"step": step, "reward": step / 10, "num_tokens": 100 * step} for step in (2, 9, 10)]
    for count in (1, 2, 3):
        (folder := tmp_path / f"checkpoint-{rows[count - 1]['step']}").mkdir()
        (folder / "trainer_state.json").write_text(state(*rows[:count], max_steps=12))
    (tmp_path / "trainer_state.json").write_text(state(rows[0]))
    log = read(tmp_path)
    assert (log.name, log.planned_steps, log.last_step) == (str(tmp_path), 12, 10)
    assert in_our_names(log) == {
        "reward/raw": {2: 0.2, 9: 0.9, 10: 1.0},
        "tokens/total_with_prompts": {2: 200, 9: 900, 10: 1000},
    }


@pytest.mark.parametrize(
    ("name", "text"), [("trainer_state.json", '{\n  "log_history": [{"st'), ("a.log", "loading\n"), ("a.jsonl", "")]
)
def test_a_log_without_metrics_has_an_error_of_its_own(tmp_path, name, text):
    with pytest.raises(NoMetricsError, match=name):
        read(tmp_path / name, text)
    with pytest.raises(NoMetricsError, match="missing"):
        read(tmp_path / "missing")


def test_rows_of_several_runs_or_samples_are_not_taken_for_a_resumed_run(tmp_path):
    rows = [{"step": step, "score": sample} for step in range(5) for sample in range(2)]
    with pytest.raises(InputError, match="not the log of one run"):
        read(tmp_path / "samples.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def test_held_out_scores_are_listed_first():
    names = ["critic/score/mean", "val-core/gsm8k/acc/best@4/std", "val-core/gsm8k/acc/mean@4", "actor/lr"]
    assert likely_scores(names) == ["val-core/gsm8k/acc/mean@4", "critic/score/mean"]
    assert likely_scores(["reward", "eval_loss", "eval_reward_std", "eval_reward"])[0] == "eval_reward"
