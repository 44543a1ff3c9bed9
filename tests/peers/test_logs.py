"""The readers, on logs that the installed verl and TRL write."""

import numpy as np
import pytest
import torch
from made_up_logs import SCORE, console, series_of, verl_rows
from tiny_models import LAB_MODEL

from ablate.trainer_logs import in_our_names, likely_scores, read_logs
from support import write

pytestmark = pytest.mark.peers


def verl_logs(folder, rows, monkeypatch, capsys):
    """What verl's console, file and TensorBoard loggers make of the rows."""
    tracking = pytest.importorskip("verl.utils.tracking")
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(folder / "run.jsonl"))
    monkeypatch.setenv("TENSORBOARD_DIR", str(folder / "events"))
    logger = tracking.Tracking("project", "run", ["console", "file", "tensorboard"])
    for step, metrics in rows:
        logger.log(metrics, step)
    logger.finish()
    write(folder / "run.log", capsys.readouterr().out)
    return [log for name in ("run.log", "run.jsonl", "events") for log in read_logs(folder / name)]


def assert_close(series, expected, rel):
    assert series.keys() >= expected.keys()
    for name in expected:
        assert series[name] == pytest.approx(expected[name], rel=rel), name


def test_verls_three_loggers(tmp_path, monkeypatch, capsys):
    rows = [
        *verl_rows(0, steps=20),
        (21, {"a/numpy": np.float64(1e-7), "a/single": np.float32(0.5), "a/n": np.int64(3)}),
    ]
    for log in verl_logs(tmp_path, rows, monkeypatch, capsys):
        assert_close(log.series, series_of(rows), 1e-6)
        assert (likely_scores(log.series)[0], log.last_step, log.notes) == (SCORE, 21, ())
    assert (tmp_path / "run.log").read_text().endswith(console(rows))  # The other tests' logs are realistic.


def test_a_nan_is_noticed_in_each_of_verls_logs(tmp_path, monkeypatch, capsys):
    rows = [(1, {"actor/grad_norm": 0.5}), (2, {"actor/grad_norm": float("nan")})]
    for log in verl_logs(tmp_path, rows, monkeypatch, capsys):
        assert (log.series, log.ends_non_finite) == ({"actor/grad_norm": {1: 0.5}}, {"actor/grad_norm"})


def test_the_metrics_that_verl_computes_get_our_names(tmp_path, monkeypatch, capsys):
    metric_utils = pytest.importorskip("verl.trainer.ppo.metric_utils")
    from verl import DataProto

    prompts, responses = (torch.arange(8) < torch.tensor(n)[:, None] for n in ([3, 3, 5, 5], [2, 8, 4, 7]))
    scores = torch.zeros(4, 8).index_put((torch.tensor([0]), torch.tensor([1])), torch.tensor(1.0))
    tensors = dict.fromkeys(("token_level_scores", "token_level_rewards", "advantages", "returns"), scores)
    tensors |= {"prompts": prompts.long(), "responses": responses.long(), "response_mask": responses.long()}
    batch = DataProto.from_dict(tensors | {"attention_mask": (mask := torch.cat([prompts, responses], 1).long())})
    batch.meta_info["global_token_num"] = mask.sum(1).tolist()
    metrics = metric_utils.compute_data_metrics(batch, use_critic=False)
    metrics |= metric_utils.compute_timing_metrics(batch, {"step": 2.0})
    metrics |= metric_utils.compute_throughout_metrics(batch, {"step": 2.0}, n_gpus=2)
    expected = {"reward/raw": 1 / 4, "response/length": 21 / 4, "response/truncated": 1 / 4, "time/step": 2}
    expected |= {"tokens/generated": 21, "tokens/total": 42, "tokens/total_with_prompts": 74}
    for log in verl_logs(tmp_path, [(1, metrics), (2, metrics)], monkeypatch, capsys):
        assert {name: series[2] for name, series in in_our_names(log).items()} == pytest.approx(expected)


def test_trls_state_events_and_printed_lines(tmp_path, capsys):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    def digits(completions, **_):
        return [sum(map(str.isdigit, text)) / 8 for text in completions]

    shape = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "num_generations": 4}
    schedule = {"max_steps": 4, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": ["tensorboard"]}
    config = trl.GRPOConfig(tmp_path / "out", max_completion_length=8, eval_on_start=True, **shape | schedule | plain)
    data = Dataset.from_dict({"prompt": ["1+2=", "3+4=", "5+6="]})
    trainer = trl.GRPOTrainer(str(LAB_MODEL), digits, config, data, data.select([0]))
    trainer.train()
    write(tmp_path / "run.log", capsys.readouterr().out)

    history = series_of([(row["step"], row) for row in trainer.state.log_history])
    names = {"reward/raw": "reward", "policy/entropy": "entropy", "response/length": "completions/mean_length"}
    names |= {"response/truncated": "completions/clipped_ratio", "clip/upper": "clip_ratio/high_mean"}
    names |= {"tokens/total_with_prompts": "num_tokens", "groups/no_signal": "frac_reward_zero_std"}
    sources = [("out", "eval_reward", 0), ("out/runs", "eval/reward", 1e-6), ("run.log", "eval_reward", 1e-3)]
    for source, score, rel in sources:
        (log,) = read_logs(tmp_path / source)
        assert (likely_scores(log.series)[0], list(log.series[score])) == (score, [0, 2, 4])
        assert log.series[score] == pytest.approx(history["eval_reward"], rel=rel)
        assert_close(in_our_names(log), {ours: history[theirs] for ours, theirs in names.items()}, rel)
    assert read_logs(tmp_path / "out")[0].planned_steps == 4
