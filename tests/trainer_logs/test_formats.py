"""The same run in each format, whole, resumed and cut off at any byte."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_logs import SCORE, console, json_lines, series_of, verl_rows, wandb_chart

from ablate.errors import InputError
from ablate.trainer_logs import NoMetricsError, in_our_names, read_logs
from support import write

ROWS = verl_rows(0, steps=12, every=4)
TEXT_FORMATS = {"a.log": console, "a.jsonl": json_lines}
QUICK = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def write_events(folder, rows, **options):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        writer.add_text("args", "not a number")
        for step, metrics in rows:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step, **options)
    return max(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns)


def in_single_precision(rows):
    return [(step, {name: float(np.float32(value)) for name, value in metrics.items()}) for step, metrics in rows]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module")
def whole_logs(folder):
    logs = {name: (text_of(ROWS).encode(), ROWS) for name, text_of in TEXT_FORMATS.items()}
    return logs | {"a.tfevents.1": (write_events(folder / "events", ROWS).read_bytes(), in_single_precision(ROWS))}


@QUICK
@given(share=st.floats(0, 1))
def test_a_log_that_is_cut_off_has_only_true_values(folder, whole_logs, share):
    for name, (content, rows) in whole_logs.items():
        (folder / name).write_bytes(content[: round(share * len(content))])
        try:
            (log,) = read_logs(folder / name)
        except NoMetricsError:
            assert share < 0.05
            continue
        assert all(series.items() <= series_of(rows)[metric].items() for metric, series in log.series.items())
        assert log.last_step >= 12 * share - 2


@QUICK
@given(saved=st.integers(1, 11), lost=st.integers(0, 6), reached=st.integers(1, 12))
def test_a_resumed_run_replaces_the_steps_after_its_checkpoint(folder, saved, lost, reached):
    resumed = verl_rows(1, steps=saved + reached, every=4)[saved + 1 :]
    for name, text_of in TEXT_FORMATS.items():
        (log,) = read_logs(write(folder / name, text_of(ROWS[: saved + lost + 1]) + text_of(resumed)))
        assert log.series == series_of(ROWS[: saved + 1] + resumed)


@pytest.mark.parametrize("new_style", [False, True])
def test_tensorboards_files_are_joined_across_a_resume(tmp_path, new_style):
    resumed = verl_rows(1, steps=10, every=4)[7:]
    for rows in (ROWS, resumed):
        write_events(tmp_path, rows, new_style=new_style)
    (log,) = read_logs(tmp_path)
    assert (log.series, log.last_step) == (series_of(in_single_precision(ROWS[:7] + resumed)), 10)
    (selected,) = read_logs(tmp_path, {SCORE, "actor/entropy"}.__contains__)
    assert selected.series == {name: log.series[name] for name in (SCORE, "actor/entropy")}


def test_records_and_lines_may_straddle_blocks(tmp_path, monkeypatch):
    rows = in_single_precision(verl_rows(0, steps=140))  # From step 128, a step takes two bytes.
    paths = [write_events(tmp_path / "events", rows), write(tmp_path / "a.log", console(rows))]
    for module in ("event_files", "streams"):
        monkeypatch.setattr(f"ablate.trainer_logs.{module}.BLOCK", 37)
    assert [log.series for path in paths for log in read_logs(path)] == [series_of(rows)] * 2


def test_a_folder_of_several_runs_is_not_taken_for_one(tmp_path):
    for seed in range(2):
        write_events(tmp_path / str(seed), verl_rows(seed, steps=3))
    with pytest.raises(InputError, match="both start at step 1"):
        read_logs(tmp_path)


def test_openrlhfs_tags(tmp_path):
    tags = {"train/reward": 0.5, "train/response_length": 90, "train/ppo_clip_ratio": 0.25, "train/kl": 0.125}
    (log,) = read_logs(write_events(tmp_path, [(1, tags)]))
    expected = {"reward/raw": 0.5, "response/length": 90, "clip/either": 0.25, "policy/ref_kl": 0.125}
    assert in_our_names(log) == {name: {1: value} for name, value in expected.items()}


def test_a_wandb_chart_has_a_log_for_each_run(tmp_path):
    runs = {"grpo - a": ROWS, "dapo, b": verl_rows(1, steps=9, every=3)}
    logs = read_logs(write(tmp_path / "a.csv", wandb_chart(runs, SCORE, "actor/entropy")))
    assert {log.name: (log.series[SCORE], log.last_step) for log in logs} == {
        name: (series_of(rows)[SCORE], rows[-1][0]) for name, rows in runs.items()
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('"Relative Time (Process)","a - acc"\n"1.5","0.5"', "x-axis is 'Relative Time"),
        ("Step,Group: a - acc,Group: a - acc__MIN,Group: a - acc__MAX\n1,0.5,0.4,0.6", "mean of a group of runs"),
        ("epoch,acc\n1,0.5", "no step column"),
        ("Name,acc\na,0.5\na,0.6", "a has several rows"),
        ("run,step,acc\na,1,0.5\nTotal,1,0.5", "a.csv:3: run is 'Total'"),
    ],
)
def test_a_wandb_export_that_hides_the_runs_or_the_steps_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_logs(write(tmp_path / "a.csv", text))


def test_a_chart_may_have_been_rearranged_in_a_spreadsheet(tmp_path):
    logs = read_logs(write(tmp_path / "a.csv", "b - acc;Remark;Step;a - acc\n0,5;good;10;0,25"))
    assert {log.name: log.series for log in logs} == {"a": {"acc": {10: 0.25}}, "b": {"acc": {10: 0.5}}}


def test_wandbs_table_of_runs_gives_the_last_values_of_those_that_finished(tmp_path):
    text = "Name,State,Notes,_step,acc\na,finished,-,50,0.5\na,finished,-,50,0.6\nb,crashed,-,7,0.1"
    assert {log.name: log.series for log in read_logs(write(tmp_path / "a.csv", text))} == {
        "a (line 2)": {"acc": {50: 0.5}},
        "a (line 3)": {"acc": {50: 0.6}},
        "b": {},
    }


def test_wandbs_history_is_read_by_the_trainers_step(tmp_path):
    rows = [
        {"run": run, "_step": 2 * step + evaluated, "train/global_step": 10 * step}
        | ({"eval/reward": step / 8} if evaluated else {"train/reward": len(run)})
        for run in ("a", "bb")
        for step in (1, 2)
        for evaluated in (0, 1)
    ]
    pl.DataFrame(rows).write_csv(tmp_path / "a.csv")
    assert {log.name: log.series for log in read_logs(tmp_path / "a.csv")} == {
        run: {"train/reward": {10: len(run), 20: len(run)}, "eval/reward": {10: 0.125, 20: 0.25}} for run in ("a", "bb")
    }


def test_totals_are_not_made_from_some_of_the_steps(tmp_path):
    whole, sparse = (in_our_names(*read_logs(write(tmp_path / "a.log", console(ROWS[::n])))) for n in (1, 2))
    assert (whole["tokens/total"][12], whole["tokens/total_with_prompts"][12]) == (12 * 64 * 200, 12 * 64 * 250)
    assert whole.keys() - sparse.keys() == {"tokens/total", "tokens/total_with_prompts", "time/step"}
