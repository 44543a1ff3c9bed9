"""What a plan makes of optimizer settings: ids, traps, searches, branches, screens and memory."""

import pytest

from ablate import lab
from ablate.config import RunConfig
from ablate.errors import InputError
from ablate.memory import gpu_bytes, host_bytes
from ablate.model_size import Size
from ablate.run_ids.ingredients import shorter_runs
from ablate.spec.spec import load_spec
from ablate.sweep.search import Searcher
from support import ONE_ARM, plan_of, setup_of, write

ARMS = "seeds: 3\narms:\n  adamw: {}\n"
SGD = ARMS + "  sgd: {train.optimizer: sgd}\n"
SHARED = "shared_learning_rate"


def ids(folder, *overrides):
    return list(plan_of(folder, ONE_ARM, *overrides, seeds=1).setups)


@pytest.mark.parametrize(
    ("choice", "setting", "acts"),
    [
        ("optimizer=adamw", "betas=[0.9,0.95]", True),
        ("optimizer=muon", "eps=1e-15", True),
        ("optimizer=muon", "momentum=0", True),
        ("schedule=linear", "min_lr_ratio=0.1", True),
        ("optimizer=adamw", "momentum=0.9", False),
        ("optimizer=sgd", "betas=[0.9,0.95]", False),
        ("optimizer=sgd", "eps=1e-15", False),
        ("optimizer=sgd", "momentum=0", False),
        ("optimizer=muon", "momentum=0.95", False),
        ("schedule=constant", "min_lr_ratio=0.1", False),
    ],
)
def test_a_setting_changes_the_id_only_if_it_changes_the_run(tmp_path, choice, setting, acts):
    assert (ids(tmp_path, f"train.{choice}", f"train.{setting}") != ids(tmp_path, f"train.{choice}")) == acts


@pytest.mark.parametrize("setting", ["betas: 0.9", "betas: [0.9]", "betas: [0.9, 1]", "eps: 0", "momentum: 1"])
def test_a_bad_value_is_refused_at_its_line(tmp_path, setting):
    with pytest.raises(InputError, match=rf"sweep.yaml:2: base.train.{setting.partition(':')[0]}"):
        plan_of(tmp_path, f"{ONE_ARM}base: {{train.{setting}}}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SGD, {SHARED}),
        (SGD + "base: {train: {betas: [0.9, 0.95], eps: 1e-15, momentum: 0.9}}", {SHARED}),
        (SGD + "tune: {space: {train.lr: [1e-4, 1e-1]}}", set()),
        (SGD + "across: {train.lr: [1e-4, 1e-1]}", set()),
        (ARMS + "  sgd_lr: {train.optimizer: sgd, train.lr: 0.1}", set()),
        (ARMS + "  momentum: {train.momentum: 0.9}", {"inert", "identical"}),
        (ARMS + "  momentum: {train.momentum: 0.9}\nbase: {train.optimizer: sgd}", {SHARED}),
        (ARMS + "  momentum: {train.momentum: 0.9}\nbase: {train.optimizer: muon}", set()),
        (ARMS + "  sgd: {train.optimizer: sgd, train.eps: 1e-15}\nbase: {train.eps: 1e-15}", {SHARED, "inert"}),
        (ARMS + "  linear: {train.schedule: linear}\nbase: {train.min_lr_ratio: 0.1}", set()),
        (ARMS + "base: {train.min_lr_ratio: 0.1}", {"inert"}),
        (ARMS + "base: {train.momentum: 0.9}\nacross: {train.optimizer: [adamw, sgd]}", set()),
    ],
)
def test_traps(tmp_path, text, expected):
    assert {trap.kind for trap in plan_of(tmp_path, text).manifest.traps} - {"few_problems"} == expected


def test_an_arm_does_not_differ_in_what_its_optimizer_ignores(tmp_path):
    _, sgd = plan_of(tmp_path, SGD, "train.betas=[0.9,0.95]").manifest.variants
    assert list(map(str, sgd.differences)) == ["train.optimizer: adamw -> sgd"]


def test_cells_that_differ_only_in_an_unread_key_are_refused(tmp_path):
    with pytest.raises(InputError, match="identical runs"):
        plan_of(tmp_path, ONE_ARM + "across: {train.momentum: [0.5, 0.9]}")


def test_a_search_spends_no_trials_on_an_unread_key(tmp_path):
    def notes(text):
        return Searcher(load_spec(str(write(tmp_path / "s.yaml", text))), tmp_path, False).announcement()

    momentum = "train.momentum: [0.5, 0.9]"
    assert "train.momentum cannot apply to adamw. Its search has 2 trials, over train.lr." in notes(
        f"{SGD}tune: {{space: {{train.lr: [1e-4, 1e-1], {momentum}}}}}"
    )
    assert len(notes(f"search: {{space: {{train.optimizer: [adamw, sgd], {momentum}}}}}")) == 1
    with pytest.raises(InputError, match=r"applies to no arm: it has no effect with train\.optimizer=adamw"):
        notes(f"search: {{space: {{{momentum}}}}}")


def test_only_settings_that_keep_the_optimizers_state_can_branch_or_be_screened(tmp_path):
    text = ARMS + "  eps: {train.eps: 1e-15}\n  floor: {train.min_lr_ratio: 0.1}\n"
    fixed, base = "  betas: {train.betas: [0.9, 0.95]}\n  muon: {train.optimizer: muon}\n", "train.schedule=cosine"
    (screen,) = plan_of(tmp_path, text + fixed, base).screens
    assert [candidate.name for candidate in screen.candidates] == ["eps"]
    assert "changes a schedule" in screen.left_out["floor"]
    assert setup_of(plan_of(tmp_path, text + "branch_at: 2", base), "floor").trunk
    with pytest.raises(InputError, match=r"differ in train\.optimizer"):
        plan_of(tmp_path, SGD + "branch_at: 2")


@pytest.mark.parametrize(("setting", "continues"), [("optimizer=muon", True), ("schedule=linear", False)])
def test_a_run_continues_a_shorter_one_unless_its_rate_decays(tmp_path, setting, continues):
    setup = setup_of(plan_of(tmp_path, ONE_ARM, f"train.{setting}"))
    assert bool(list(shorter_runs(setup.config, setup.ingredients, 0))) == continues


def test_memory_estimates_count_the_optimizers_state_and_muons_whole_matrix():
    def estimates(matrix=0, **train):
        size = Size(10**9, 10**8, 1, 1, 1, matrix=matrix)
        sections = {"model": {"path": "x"}, "data": {"train": {"task": "puzzle"}}, "train": train | {"device": "cpu"}}
        config = RunConfig.model_validate(sections)
        return gpu_bytes(config, size, None).learner, host_bytes(config, size).learner

    for train, floats_saved in [
        ({"optimizer": "sgd"}, 2e9),
        ({"optimizer": "sgd", "momentum": 0.9}, 1e9),
        ({"optimizer": "muon"}, 9e8),
    ]:
        assert estimates(**train) == pytest.approx([adamw - 4 * floats_saved for adamw in estimates()])
    assert estimates(10**8, optimizer="muon") > estimates(optimizer="muon")
    assert estimates(10**8) == estimates()


@pytest.mark.parametrize(
    ("text", "warns"),
    [
        ("base: {model.path: MINE}", True),
        ("profile: routes\nbase: {model.path: MINE}", True),
        ("base: {model.path: MINE, train.lr: 6e-4}", False),
        ("base: {model.path: MINE, train.lr: 6e-4, recipe: ppo}", True),
        ("base: {model.path: MINE, train.lr: 6e-4, train.critic_lr: 1e-5, recipe: ppo}", False),
        ("stages: {first: {model.path: MINE}}\narms: {a: {model.path: 'stage:first', train.lr: 6e-4}}", True),
        ("base: {model.path: 'lab:neox-small-base'}", False),
        ("profile: mine.yaml\nbase: {model.path: MINE}", False),
    ],
)
def test_a_model_of_ones_own_at_the_labs_learning_rate_gets_a_warning(tmp_path, text, warns):
    write(tmp_path / "mine.yaml", "base: {train.lr: 6e-4, data.train: {task: puzzle, size: 4}}")
    plan = plan_of(
        tmp_path, text.replace("MINE", str(lab.WEIGHTS / "qwen3-small-base")) + "\n" + ARMS * ("arms" not in text)
    )
    assert any("chose for its own tiny models" in note for note in plan.manifest.notes) == warns
