"""The shipped TRL example as a sweep, with the installed TRL and a lab model."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from tiny_models import LAB_MODEL

from support import ROOT, cli, puzzles, write_rows

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("no_mlflow")]
pytest.importorskip("trl")
SMALL = {
    "model": LAB_MODEL,
    "learning_rate": "1e-3",
    "max_completion_length": 24,
    "max_steps": 6,
    "eval_steps": 2,
    "use_cpu": "true",
    "bf16": "false",
    "gradient_checkpointing": "false",
}


def test_the_example_reaches_a_verdict_and_compare_gives_the_same_numbers(tmp_path):
    shutil.copytree(ROOT / "examples" / "trl", tmp_path, dirs_exist_ok=True)
    rows = [{"prompt": problem.question, "answer": 0} for problem in puzzles(96)]
    write_rows(tmp_path / "train.jsonl", rows[:80]), write_rows(tmp_path / "test.jsonl", rows[80:])
    overrides = ["command.gpus=0", *(f"command.options.--{name}={value}" for name, value in SMALL.items())]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    done = cli("run", "sweep.yaml", *overrides, "--seeds", 3, "--json", cwd=tmp_path, env=variables)
    assert done.returncode == 0, done.stderr
    swept = json.loads(done.stdout)
    (comparison,) = swept["comparisons"]
    assert (comparison["n"], comparison["provisional"], comparison["verdict"] is None) == (3, False, False)
    assert len({run["score"] for run in swept["runs"]}) > 2
    for run in swept["runs"]:
        output = tmp_path / "runs" / "store" / run["id"] / "output"
        history = json.loads((output / "trainer_state.json").read_text())["log_history"]
        first, *later = (row["eval_reward"] for row in history if "eval_reward" in row)
        assert (run["initial"], run["score"]) == (first, pytest.approx(sum(later) / 3))
        shutil.copytree(output, tmp_path / "logs" / f"{run['arm']}-{run['seed']}")
    arms = ["grpo=logs/grpo-*", "no_std=logs/no_std-*"]
    done = cli("compare", *arms, "--score", "eval_reward", "--margin", swept["margin"], "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    compared = json.loads(done.stdout)
    assert sorted(run["score"] for run in compared["runs"]) == sorted(run["score"] for run in swept["runs"])
    numbers = {key: comparison[key] for key in ("effect", "low", "high", "p", "n")}
    assert {key: compared["comparisons"][0][key] for key in numbers} == pytest.approx(numbers)
    assert compared["comparisons"][0]["verdict"] == comparison["verdict"]
