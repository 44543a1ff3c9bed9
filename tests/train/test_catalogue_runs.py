"""What tricks ask of the loop: a critic, a reference, a greedy response, a lagging sampler. And the diagnostics."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from replay import fixed_rollout, replayed
from tiny_models import ARCHITECTURES, LAB_MODEL, on_cpu, save_tiny_model, train_here

import ablate
from ablate.recipe.recipe import needs
from ablate.train.diagnostics import ends_in_repetition
from ablate.train.learning.learner import TorchLearner
from ablate.train.learning.policy import Tokens
from ablate.train.learning.value_model import ValueModel
from ablate.train.models import load_model
from support import ONE_ARM, numbers, plan_of


def steps_of(folder, *overrides):
    outcome, run = train_here(folder, *overrides)
    assert outcome.status == "finished"
    return numbers(run)


@pytest.mark.parametrize(
    ("recipe", "critic", "reference"), [("dapo", False, False), ("ppo", True, False), ("rloo", False, True)]
)
def test_a_critic_and_a_reference_exist_only_on_request(recipe, critic, reference):
    learner = TorchLearner(load_model(LAB_MODEL), on_cpu(), 1, needs(ablate.compose(recipe)))
    assert (learner._critic is not None, learner._reference is not None) == (critic, reference)
    assert {name.partition("/")[0] for name in learner.state()} & {"critic", "held"} == (
        {"critic"} if critic else set()
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_value_depends_on_all_before_its_token_and_on_nothing_else(tmp_path, architecture):
    critic = ValueModel(load_model(save_tiny_model(tmp_path, architecture)), "fp32")
    torch.nn.init.normal_(critic.head)
    alone = critic(Tokens([(1, 2)], [(3, 4, 5)], "cpu"))[0]
    beside = critic(Tokens([(1, 2), (9,) * 7], [(3, 8, 5), (9,)], "cpu"))[0]
    assert alone.isclose(beside, atol=1e-4).tolist() == [True, True, False]


def test_the_critic_warms_up_alone_at_its_own_rate_and_learns_the_returns(tmp_path):
    settings = [
        "tricks=[gae: {warmup: 11}]",
        "train.steps=12",
        "train.epochs=2",
        "train.critic_lr=3e-3",
        "train.lr=1e-4",
    ]
    steps = numbers(replayed(tmp_path, *settings, "train.warmup=2"))[1:]
    assert [(step.get("update/lr"), step["critic/lr"]) for step in steps[-2:]] == [(None, 3e-3), (5e-5, 3e-3)]
    assert len({step["policy/entropy"] for step in steps}) == 1
    assert (steps[0]["critic/value"], steps[0]["critic/explained_variance"]) == (0, 0)
    assert steps[-1]["critic/explained_variance"] > 0.5


@pytest.mark.parametrize("estimator", ["k2", "full"])
def test_kl_in_the_reward_starts_at_zero_and_its_coefficient_adapts(tmp_path, estimator):
    trick = f"kl_reward: {{coef: 0.1, target: 1e-9, horizon: 64, estimator: {estimator}}}"
    steps = steps_of(tmp_path, f"tricks=[group_mean, {trick}]", "train.steps=3")[1:]
    assert [step["kl_reward/kl"] > 1e-9 for step in steps] == [False, True, True]
    assert [step["kl_reward/coef"] for step in steps] == pytest.approx([0.1, 0.09, 0.099])


def test_the_greedy_response_is_the_baseline_and_its_tokens_are_counted(tmp_path):
    # So cold that every sample is the greedy response, and the penalty must be subtracted from both.
    settings = ["rollout.temperature=1e-4", "train.steps=1", "tricks=[greedy_baseline, overlong_penalty: {buffer: 40}]"]
    step = steps_of(tmp_path, *settings)[1]
    assert (step["update/grad_norm"], step["trick/greedy_baseline"]) == (0, 1)
    assert step["tokens/generated"] == 9 * step["tokens/discarded"] == 9 * 4 * step["response/length"]


def test_a_lagging_sampler_catches_up_on_time_and_evaluation_sees_the_current_weights(tmp_path):
    settings = ["train.steps=4", "eval.every=1", "eval.problems=32", "train.lr=3e-3"]
    stale = steps_of(tmp_path / "stale", "tricks=[group_mean, truncated_is, stale_rollouts: {every: 3}]", *settings)
    for metric, least in (("trick/stale_rollouts", 0), ("policy/sampler_gap", 1e-3), ("trick/truncated_is", 0)):
        assert [step[metric] > least for step in stale[1:]] == [False, True, True, False]
    fresh = steps_of(tmp_path / "fresh", "tricks=[group_mean]", *settings[1:], "train.steps=1")
    assert stale[1]["eval/length"] == fresh[1]["eval/length"]


def test_a_random_reward_leaves_the_raw_reward_and_the_evaluation_true(tmp_path):
    true, random = (
        steps_of(tmp_path / name, f"tricks=[{name}]", "train.lr=0", "train.steps=4")
        for name in ("group_mean", "random_reward")
    )
    for metric in ("reward/raw", "eval/accuracy"):
        assert true[4][metric] == random[4][metric]
    coins = [step["reward/shaped"] for step in random[1:]]
    assert len(set(coins)) > 1
    assert sum(coins) / 4 == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("trick", "cause"), [("gae: {warmup: 50}", "train.steps"), ("kl_reward: {target: 1, horizon: 25}", "horizon")]
)
def test_a_trick_that_does_not_fit_the_run_is_refused_in_the_plan(tmp_path, trick, cause):
    with pytest.raises(ablate.InputError, match=f"{trick.partition(':')[0]} cannot run: .*{cause}"):
        plan_of(tmp_path, ONE_ARM, f"tricks=[{trick}]")


@pytest.mark.parametrize(
    "trick", ["no_clip", "dual_clip", "cispo", "soft_gate", "sequence_ratio", "kl_cov", "clip_lower"]
)
def test_a_trick_that_needs_a_second_update_is_flagged_in_the_plan(tmp_path, trick):
    traps = plan_of(tmp_path, ONE_ARM, f"tricks=[group_mean, {trick}]", "train.minibatches=1").manifest.traps
    assert [(trap.kind, trap.message.split()[0]) for trap in traps] == [("inert", trick)]


@pytest.mark.parametrize(
    ("tricks", "mend"),
    [("group_mean, group_std, kl_reward", "dynamic_sampling"), ("gdpo", "overlong_penalty"), ("cispo", "group_mean")],
)
def test_a_misleading_combination_is_flagged_until_it_is_mended(tmp_path, tricks, mend):
    before, after = (plan_of(tmp_path, ONE_ARM, f"tricks=[{tricks}, {more}]").manifest.traps for more in ("", mend))
    assert ([trap.kind for trap in before], after) == (["misleading"], [])


def test_the_diagnostics_count_the_tokens_that_were_trained_on(tmp_path):
    run = replayed(tmp_path, "tricks=[group_mean]", "train.steps=1", "train.epochs=2", "train.lr=2e-3")
    (found,), step = run.rows("diagnostics"), numbers(run)[1]
    rows = [row for group in fixed_rollout() for row in group]
    model = load_model(LAB_MODEL)
    chances = [
        model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].softmax(1)[range(len(ids)), ids]
        for prompt, ids, _ in rows
    ]
    assert found["probabilities"] == torch.cat(chances).histc(10, 0, 1).tolist()
    for bound, right in (("upper", 1), ("lower", 0)):
        eligible = Counter(id_ for _, ids, score in rows[4:] if score == right for id_ in ids * 2)
        counts = Counter({id_: count for id_, _, count in found["clipped"][bound]})
        assert counts <= eligible
        assert 0 < counts.total() == pytest.approx(step[f"clip/{bound}"] * 2 * step["tokens/generated"])
    assert all(text == str(id_) for id_, text, _ in found["clipped"]["upper"] if id_ <= 60)
    assert found["truncated"] == {"rewarded": {"count": 4, "repeating": 0}, "unrewarded": {"count": 2, "repeating": 0}}


@given(st.integers(0, 30), st.integers(1, 30), st.integers(0, 70))
def test_repetition_is_one_block_twice_over_in_at_least_twenty_tokens(lead, period, length):
    ids = (*range(100, 101 + lead), *(place % period for place in range(length)))
    assert ends_in_repetition(ids) == (length >= max(20, 2 * period))
