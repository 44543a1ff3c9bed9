import math
import sys

import numpy as np
import pytest
import torch

import ablate
import ablate.tricks
from ablate.recipe import registry, slots
from ablate.recipe.recipe import measured
from ablate.recipe.tally import Tally
from support import write


class Narrow(slots.LowerClip, slots.UpperClip):
    name = "narrow"

    def least_ratio(self):
        return 0.9

    def greatest_ratio(self):
        return 1.1


@pytest.mark.parametrize(
    ("tricks", "message"),
    [
        (["group_mean", "batch_mean"], "batch_mean and group_mean both fill the baseline slot"),
        (["grpo", "batch_std"], "batch_std and group_std both fill the scale slot"),
        (["clip_higher", Narrow()], "narrow and clip_higher both fill the upper clip bound slot"),
        (["group_std"], "group_std .* Add group_mean"),
        (["group_std", "batch_mean"], "group_std .* Replace batch_mean"),
        (["clip_higher", "no_clip"], "clip_higher .* no_clip does not use clip bounds"),
        (["kl_loss", {"kl_loss": {"coef": 1}}], "kl_loss is listed twice"),
        (["clip_hihger"], "Did you mean 'clip_higher'"),
        ([{"clip_higher": {"hihg": 1}}], "Did you mean 'high'"),
        ([{"clip_higher": {"high": "0.3"}}], "high: should be a valid number"),
        ([{"clip_higher": {"high": True}}], "high: should be a valid number"),
        ([{"clip_higher": {"high": math.nan}}], "high: should be a finite number"),
        ([{"clip_higher": {"high": -1}}], "high: should be greater than 0"),
        ([{"clip_higher": 0.3}], "parameters must be a mapping"),
        ([{"kl_loss": {"estimator": "ful"}}], "Did you mean 'full'"),
        ([{"reward_scale": {"low": 1, "high": 0}}], "must be less than high"),
        ([{"dapo": {"high": 1}}], "dapo is a named recipe"),
        ([3], "a trick must be a name or"),
    ],
)
def test_refusals_name_the_cause(tricks, message):
    with pytest.raises(ablate.InputError, match=message):
        ablate.compose(tricks)


def test_a_listed_trick_sets_the_parameters_of_a_recipes_own_in_either_order():
    wider = {"clip_higher": {"high": 0.4}}
    assert ablate.compose(["dapo", wider]) == ablate.compose([wider, "dapo"])
    assert "clip_higher(high=0.4)" in repr(ablate.compose(["dapo", wider]))


@pytest.mark.parametrize(
    ("trick", "call", "keyword"),
    [
        ("kl_loss", lambda recipe, x: recipe.loss(x, x, x, x), "ref_logp"),
        ("overlong_filter", lambda recipe, x: recipe.loss(x, x, x, x), "truncated"),
        ("overlong_filter", lambda recipe, x: recipe.weights(x), "truncated"),
        ("overlong_penalty", lambda recipe, x: recipe.shape([1, 0], x), "max_tokens"),
    ],
)
def test_a_missing_input_names_the_trick(trick, call, keyword):
    with pytest.raises(ablate.InputError, match=f"{trick} needs `{keyword}`"):
        call(ablate.compose([trick]), torch.ones(2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda recipe, x: recipe.loss(x, x, torch.ones(2), x), r"advantages must have shape \[B, T\]"),
        (lambda recipe, x: recipe.loss(x, x, x, x, weights=x[:1]), "weights has shape"),
        (lambda recipe, x: recipe.advantages([1, 0, 1], [0, 0], x), r"rewards must have shape \[B\]"),
        (lambda recipe, x: recipe.weights(x, truncted=[0, 1]), "Did you mean 'truncated'"),
    ],
)
def test_a_shape_that_would_broadcast_or_a_mistyped_keyword_is_refused(call, message):
    with pytest.raises(ablate.InputError, match=message):
        call(ablate.compose([]), torch.ones(2, 2))


def test_group_ids_may_be_anything_in_any_order_and_reward_components_are_summed():
    ids = np.array(["uid-b", "uid-a", "uid-b", "uid-a"], dtype=object)
    rewards = torch.tensor([[1.0, 1.0], [0, 0], [0, 0], [0.5, 0.5]])
    advantages = ablate.compose(["group_mean"]).advantages(rewards, ids, [[1, 1], [1, 0], [1, 0], [0, 1]])
    assert advantages.tolist() == [[1, 1], [-0.5, 0], [-1, 0], [0, 0.5]]


def test_clip_fractions_count_only_the_tokens_whose_gradient_was_cut():
    tally = Tally()
    ratios = torch.tensor([[1.1, 1.25, 1.3, 0.7, 1.3, 0.7, 0.7, 1.3, 9.0]])
    advantages = [[1, 1, 1, 1, -1, -1, -1, 0, 1]]
    recipe = measured(ablate.compose(["clip_higher"]), tally)
    recipe.loss(ratios.log(), torch.zeros(1, 9), advantages, [[1] * 8 + [0]])
    means = tally.means()
    assert (means["clip/upper"], means["clip/lower"], means["trick/clip_higher"]) == (1 / 8, 2 / 8, 1 / 8)
    assert means["policy/ratio"] == pytest.approx(7.05 / 7)  # Without the token that has no advantage.


def test_a_huge_ratio_on_a_clipped_token_leaves_a_finite_gradient():
    logp = torch.zeros(1, 1, requires_grad=True)
    ablate.compose([]).loss(logp, [[-200.0]], [[1.0]], [[1]]).backward()
    assert logp.grad.item() == 0


def test_a_new_trick_is_one_file(tmp_path, monkeypatch, request):
    write(
        tmp_path / "double.py",
        "from ablate.recipe.slots import RewardTransform\n"
        "class Double(RewardTransform):\n"
        "    name = 'double'\n"
        "    def transform(self, inputs): return 2 * inputs.rewards\n",
    )
    monkeypatch.setattr(ablate.tricks, "__path__", [*ablate.tricks.__path__, str(tmp_path)])
    registry._shipped.cache_clear()
    request.addfinalizer(registry._shipped.cache_clear)
    assert ablate.compose(["double"]).shape([1, 3]).tolist() == [2, 6]
    del sys.modules["ablate.tricks.double"]
