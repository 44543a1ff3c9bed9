"""Each mistake is named with its file, line and key."""

import pytest

from ablate.errors import InputError
from ablate.spec.spec import load_spec
from support import TWO_ARMS, plan_of, write

BOMB = "a: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "place", "mend"),
    [
        ("seed: 3", "4: seed", "Did you mean 'seeds'"),
        ("base:\n  train:\n    stpes: 3", "6: base.train.stpes", "Did you mean 'train.steps'"),
        ("base:\n  trian: {steps: 3}", "5: base.trian", "Did you mean 'train'"),
        ("base:\n  rollout.lr: 3", "5: base.rollout.lr", "Did you mean 'train.lr'"),
        ("base:\n  clip_higher: {}", "5: base.clip_higher", "tricks: [clip_higher]"),
        ("base:\n  train: 3", "5: base.train", "should be a mapping"),
        ("base:\n  train.steps: many", "5: base.train.steps", "should be a valid integer, but is 'many'"),
        ("base:\n  train.steps: true", "5: base.train.steps", "should be a valid integer"),
        ("base:\n  train.steps: 0", "5: base.train.steps", "greater than or equal to 1"),
        ("base:\n  train.lr: 1e999", "5: base.train.lr", "finite"),
        ("base:\n  train.schedule: cosin", "5: base.train.schedule", "Did you mean 'cosine'"),
        ("base:\n  train.lr: 1\n  train: {lr: 2}", "6: base.train.lr", "already set at"),
        ("base:\n  rollout.prompts: 6", "5: base.rollout.prompts", "Try train.minibatches=3"),
        ("base:\n  rollout.group_size: 1", "3: arms.centred.tricks", "rollout.group_size must be at least 2"),
        ("base:\n  tricks:\n  - kl_loss\n  - clip_hier", "7: base.tricks", "Did you mean 'clip_higher'"),
        ("base:\n  tricks: [clip_higher: {hgih: 1}]", "5: base.tricks", "Did you mean 'high'"),
        ("base:\n  tricks: [kl_loss, kl_loss]", "5: base.tricks", "listed twice"),
        ("base:\n  tricks: [batch_mean]", "3: arms.centred.tricks", "batch_mean and group_mean"),
        ("base:\n  tricks: [overlong_penalty: {buffer: 41}]", "5: base.tricks", "longer than rollout.max_tokens"),
        ("base:\n  recipe: dappo", "5: base.recipe", "Did you mean 'dapo'"),
        ("base:\n  recipe: dapo\n  without: [clip_high]", "6: base.without", "Did you mean 'clip_higher'"),
        ("base:\n  model.path: lab:qwen-small-base", "5: base.model.path", "Did you mean 'lab:qwen3-small-base'"),
        ("base:\n  model.path: ./absent", "5: base.model.path", "there is no model folder"),
        ("base:\n  model.path: .", "5: base.model.path", "not a transformers model"),
        (
            "base:\n  model.path: not a name",
            "5: base.model.path",
            "is not a folder, and could not be fetched from the hub",
        ),
        ("base:\n  data.train: sweep.yml", "5: base.data.train", "sweep.yaml'?"),
        ("base:\n  data.eval: sweep.yaml", "5: base.data.eval", "no question column"),
        ("base:\n  data.train: {task: puzle}", "5: base.data.train", "Did you mean 'puzzle'"),
        ("base:\n  data.train.size: 99", "5: base.data.train.size", "from 3 to 12"),
        ("base:\n  data.template: none", "5: base.data.template", "must contain {question}"),
        ("across:\n  kind: [base, alined]", "5: across.kind", "Did you mean 'aligned'"),
        ("across:\n  dificulty: [easy]", "5: across.dificulty", "Did you mean 'difficulty'"),
        ("across:\n  train.lr: [1e-3, 0.001]", "5: across.train.lr", "a value is repeated"),
        ("across:\n  kind: []", "5: across.kind", "should list single values"),
        ("across: {kind: [base, aligned]}\nbase: {model.path: 'lab:neox-small-base'}", "4: across", "identical runs"),
        ("base:\n  model.revision: main", "5: base.model.revision", "applies only to models on the Hugging Face hub"),
        ("base:\n  without: kl_loss", "5: base.without", "cannot be removed"),
        ("base:\n  rollout.tensor_parallel: 2", "5: base.rollout.tensor_parallel", "needs rollout.engine=vllm"),
        ("base:\n  rollout: {engine: vllm, temperature: 3}", "5: base.rollout.temperature", "from 0.01 to 2"),
        (
            "  short: {rollout.max_tokens: 20, train.steps: 9}\nbase: {tricks: [overlong_penalty: {buffer: 30}]}",
            "4: arms.short.rollout.max_tokens",
            "buffer of 30",
        ),
        ("baseline: plian", "4: baseline", "Did you mean 'plain'"),
        ("profile: smal", "4: profile", "Did you mean 'small'"),
        ("metric: eval/acuracy", "4: metric", "Did you mean 'eval/accuracy'"),
        ("goal: maximum", "4: goal", "Did you mean 'max'"),
        ("margin: -1", "4: margin", "greater than 0"),
        ("seeds: 0", "4: seeds", "a count from 1"),
        ("seeds: [1, 1]", "4: seeds", "a seed is repeated"),
        ("name: ../elsewhere", "4: name", "cannot name the sweep's folder"),
        ("name: store", "4: name", "cannot name the sweep's folder"),
        ("  plain: {}", "4: arms.plain", "repeated from line 2"),
        ("  hot: {eval.temperature: 2}", "4: arms.hot.eval.temperature", "evaluated differently"),
        ("  easy: {difficulty: easy}", "1: arms", "evaluated on different problems"),
        ("base:\n\tkind: base", "5", "not valid YAML"),
        ("base: &b {train: *b}", "", "an alias refers to itself"),
        pytest.param(BOMB, "", "once its aliases are expanded", id="bomb"),
    ],
)
def test_a_mistake_in_the_file(tmp_path, text, place, mend):
    with pytest.raises(InputError) as raised:
        plan_of(tmp_path, TWO_ARMS + text)
    assert str(raised.value).startswith(f"{tmp_path / 'sweep.yaml'}:{place}")
    assert mend in str(raised.value)


@pytest.mark.parametrize("text", ["", "[]", "just text", "arms: []", "arms: {}", "\0"])
def test_a_file_that_is_no_sweep(tmp_path, text):
    with pytest.raises(InputError, match=r"sweep\.yaml"):
        plan_of(tmp_path, text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "train.step: .* Did you mean 'train.steps'"),
        ("train.steps=", "train.steps: should be a valid integer"),
        ("train.steps", "key=value"),
        ("seeds=3", "Use --seeds"),
        ("tricks=[a", "not valid YAML"),
        ("tricks=[group_mean]", "erase the difference"),
        ("recipe=grpo", "erase the difference"),
        ("train.lr=1e-5", "train.lr: .* erase the difference"),
        ("kind=base", "erase the difference. To run one cell, use across.kind="),
        ("model.path=lab:neox-small-base", "model.path: .* erase the difference"),
        ("train.epochs=1", "train.epochs: .* erase the difference"),
    ],
)
def test_a_mistake_on_the_command_line(tmp_path, override, message):
    text = TWO_ARMS + "  fast: {train.lr: 2e-3, train.warmup: 3}\nacross: {kind: [base, aligned], train.epochs: [1, 2]}"
    with pytest.raises(InputError, match=f"^command line: .*{message}"):
        plan_of(tmp_path, text, override)


def test_a_missing_sweep_offers_the_nearest(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'clip_higher'"):
        load_spec("clip_higer")
    write(tmp_path / "mine.yaml", TWO_ARMS)
    with pytest.raises(InputError, match=r"Did you mean .*mine\.yaml"):
        load_spec(str(tmp_path / "mien.yaml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question: " + "a" * 2**20, "larger than 1 MiB"),
        ("base: " + "[" * 60 + "]" * 60, "the limit is 50 levels"),
        ("base: " + "[" * 100_000, "the limit is 50 levels"),
    ],
    ids=["size", "nesting", "endless nesting"],
)
def test_the_limits_on_a_spec(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        plan_of(tmp_path, text)
