"""`plan` says why a run that was cached no longer is."""

import json
import shutil

import pytest
from tiny_models import LAB_MODEL

from ablate.planning.cache_misses import cache_misses
from ablate.run_ids import ingredients
from support import cli, plan_of, plugin, store_run, sums, write, write_rows

SWEEP = """
seeds: 2
plugins: [mine.py]
base: {model.path: ./model, data.train: train.jsonl, data.eval: eval.jsonl, rewards: [exact, reward.py]}
arms: {plain: {}, own: {tricks: [bonus, clip_higher]}}
"""
BONUS = plugin("bonus", "self.size").replace("    def term", "    size: float = 0.5\n    def term")
REWARD = "def compute_score(solution_str):\n    return 1\n"


@pytest.fixture
def home(tmp_path):
    shutil.copytree(LAB_MODEL, tmp_path / "model")
    write(tmp_path / "mine.py", BONUS)
    write(tmp_path / "reward.py", REWARD)
    write_rows(tmp_path / "train.jsonl", sums(20))
    write_rows(tmp_path / "eval.jsonl", sums(5, start=50))
    plan = plan_of(tmp_path, SWEEP)
    plan.manifest.save(tmp_path / "runs")
    for run_id, setup in plan.setups.items():
        record = {"config": setup.config.model_dump(mode="json"), "hashed": setup.ingredients}
        store_run(tmp_path / "runs", run_id, {0: {}}).write("config", record)
    return tmp_path


def changes(home, *overrides, text=SWEEP, **options):
    misses = cache_misses(plan_of(home, text, *overrides, **options), home / "runs")
    assert all(miss.runs == 2 for miss in misses)
    return {miss.arm: miss.changed for miss in misses}


def in_both(*changed):
    return {"plain": list(changed), "own": list(changed)}


def test_new_seeds_and_new_arms_were_never_cached(home):
    assert changes(home, seeds=4, text=SWEEP.replace("{plain", "{new: {recipe: grpo}, plain")) == {}


def test_a_setting(home):
    assert changes(home, "rollout.top_k=5") == in_both("rollout.top_k (none -> 5)")


@pytest.mark.parametrize(
    ("tricks", "changed"),
    [
        ("[bonus]", "the trick clip_higher (removed)"),
        ("[bonus, clip_higher, whiten]", "the trick whiten (added)"),
        ("[bonus, clip_higher: {high: 0.3}]", "tricks.clip_higher.high (0.28 -> 0.3)"),
        ("[bonus: {size: 2.0}, clip_higher]", "tricks.bonus.size (0.5 -> 2.0)"),
    ],
)
def test_the_tricks(home, tricks, changed):
    assert changes(home, text=SWEEP.replace("[bonus, clip_higher]", tricks)) == {"own": [changed]}


def test_files(home):
    write(home / "model" / "notes.txt", "x")
    write_rows(home / "train.jsonl", sums(21))
    write(home / "reward.py", REWARD.replace("1", "2"))
    assert changes(home) == in_both("the model's files", "the training data", "the code of the reward compute_score")


def test_the_numerics(home, monkeypatch):
    monkeypatch.setattr(ingredients, "NUMERICS_VERSION", 99)
    assert changes(home) == in_both("ablate's training arithmetic, which this release corrects")


def test_the_command_says_it_in_words_and_in_json(home):
    write(home / "mine.py", BONUS.replace("+ self", "- self"))
    line = "own: 2 runs are no longer cached. Changed: the code of the trick bonus."
    assert line in cli("plan", "sweep.yaml", cwd=home).stdout.splitlines()
    assert json.loads(cli("plan", "sweep.yaml", "--json", cwd=home).stdout)["no_longer_cached"] == [
        {"arm": "own", "cell": {}, "runs": 2, "changed": ["the code of the trick bonus"]}
    ]
