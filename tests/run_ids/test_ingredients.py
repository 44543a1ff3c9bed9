import json
import shutil
from pathlib import Path

import pytest
from pydantic_core import to_jsonable_python
from tiny_models import LAB_MODEL

from ablate.launch.provenance import provenance
from ablate.planning.plan import make_plan
from ablate.records import environment
from ablate.run_ids import ingredients
from ablate.spec.settings import KEYS
from ablate.spec.spec import load_spec
from support import plan_of, sums, write_rows

PLAIN = "seeds: 1\nbase: {tricks: [group_mean, clip_higher]}\narms: {a: {}}\n"
PINNED = json.loads(Path(__file__).with_name("pinned.json").read_text())


def ids(folder, text=PLAIN, *overrides, **options):
    return list(plan_of(folder, text, *overrides, **options).setups)


@pytest.mark.parametrize(
    "override",
    [
        "train.lr=1e-4",
        "train.precision=bf16",
        "train.device=cuda",
        "train.threads=2",
        "train.ranks=2",
        "rollout.engine=vllm",
        "rollout.top_k=5",
        "eval.samples=2",
        "eval.problems=9",
        "kind=aligned",
        "difficulty=easy",
        "data.system=5",
        "tricks=[clip_higher: {high: 0.3}]",
        "without=clip_higher",
    ],
)
def test_what_decides_the_result_changes_the_id(tmp_path, override):
    assert ids(tmp_path, PLAIN, override) != ids(tmp_path)


def test_labels_order_logging_and_spelled_out_defaults_do_not(tmp_path):
    other = (
        "name: other\nmargin: 0.1\nseeds: [0]\nacross: {kind: [base]}\n"
        "arms: {b: {tricks: [clip_higher: {high: 0.28}, group_mean], log.samples: 9, train.keep_optimizer: true,\n"
        "       train.checkpoint_every: 3, train.keep_weights: false, rollout.temperature: 1}}"
    )
    assert ids(tmp_path, other) == ids(tmp_path)


@pytest.mark.parametrize(("recipe", "same"), [("grpo", True), ("ppo", False)])
def test_the_critics_rate_counts_only_where_there_is_a_critic(tmp_path, recipe, same):
    usual, other = (ids(tmp_path, PLAIN, f"recipe={recipe}", *rate) for rate in ([], ["train.critic_lr=0.1"]))
    assert (usual == other) is same


def test_more_seeds_keep_the_ids_of_the_first(tmp_path):
    more = ids(tmp_path, seeds=3)
    assert more[:1] == ids(tmp_path)
    assert len(set(more)) == 3


def test_files_count_by_their_contents_and_not_their_paths(tmp_path):
    def id_with(model, data):
        return ids(tmp_path, PLAIN, f"model.path={model}", f"data.train={data}")

    copy = shutil.copytree(LAB_MODEL, tmp_path / "copy")
    original = id_with(LAB_MODEL, write_rows(tmp_path / "a.jsonl", sums(10)))
    assert id_with(copy, write_rows(tmp_path / "b.jsonl", sums(10))) == original
    assert id_with(copy, write_rows(tmp_path / "b.jsonl", [row | {"answer": 0} for row in sums(10)])) != original
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert id_with(copy, tmp_path / "a.jsonl") != original


def test_the_version_of_the_numerics_is_in_the_id(tmp_path, monkeypatch):
    before = ids(tmp_path)
    monkeypatch.setattr(ingredients, "NUMERICS_VERSION", ingredients.NUMERICS_VERSION + 1)
    assert ids(tmp_path) != before


def test_the_version_of_the_rounding_is_in_the_provenance_and_not_in_the_id(tmp_path, monkeypatch):
    before = ids(tmp_path)
    monkeypatch.setattr(environment, "ROUNDING_VERSION", 99)
    assert (ids(tmp_path), provenance(None, "torch")["versions"]["rounding"]) == (before, 99)


def test_no_default_has_changed():
    """Ids leave defaults out, so a changed default would answer a new question with old runs."""
    assert {key: to_jsonable_python(KEYS[key].default) for key in PINNED["defaults"]} == PINNED["defaults"]
    assert [key for key, info in KEYS.items() if not info.is_required() and key not in PINNED["defaults"]] == []


def test_ids_change_only_on_purpose():
    """Every user's cache is lost when this fails. Update pinned.json only if their results would change too."""
    assert list(make_plan(load_spec("clip_higher", seeds=1)).setups) == PINNED["clip_higher"]
