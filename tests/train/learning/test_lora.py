import peft
import pytest
import torch
from safetensors.torch import load_file
from tiny_models import LAB_MODEL, save_tiny_model, train_here
from torch.testing import assert_close

from ablate.config import LoraConfig, TrainConfig
from ablate.errors import InputError
from ablate.train.learning.learner import TorchLearner
from ablate.train.learning.lora import Adapter
from ablate.train.models import load_model
from support import ONE_ARM, numbers, plan_of

LORA = ["lora.rank=4", "train.lr=3e-3"]
IDS = torch.tensor([[12, 2, 4, 63, 12, 61]])


@pytest.mark.parametrize("lora", [[], LORA])
@pytest.mark.parametrize("architecture", ["qwen3", "llama", "gpt_neox", "gpt2", "qwen3_moe"])
def test_sampler_and_learner_agree_before_and_after_updates(tmp_path, architecture, lora):
    start = save_tiny_model(tmp_path / "model", architecture)
    outcome, run = train_here(
        tmp_path, f"model.path={start}", "tricks=[random_reward, kl_loss]", "rollout.temperature=0.6", *lora
    )
    _, first, second = numbers(run)
    assert outcome.status == "finished"
    assert max(first["policy/sampler_gap"], second["policy/sampler_gap"]) < 1e-5
    assert first["policy/ref_kl"] < 1e-12 < 1e-6 < second["policy/ref_kl"]
    if lora:
        merged, adapted = (
            load_model(run.final_weights),
            peft.PeftModel.from_pretrained(load_model(start), run.final_weights / "adapter"),
        )
        assert_close(merged(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)
        assert not torch.allclose(merged(IDS).logits, load_model(start)(IDS).logits, atol=1e-2)


def test_only_the_targets_change(tmp_path):
    run = train_here(tmp_path, *LORA, "lora.targets=[q_proj, mlp.up_proj]")[1]
    before, after = load_model(LAB_MODEL).state_dict(), load_model(run.final_weights).state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert sorted(name.split(".")[-2] for name in changed) == ["q_proj", "q_proj", "up_proj", "up_proj"]
    assert all(torch.linalg.matrix_rank(after[name] - before[name], rtol=1e-3) == 4 for name in changed)
    assert len(load_file(run.final_weights / "adapter/adapter_model.safetensors")) == 8


def test_the_reference_is_the_model_without_its_adapter():
    def learner(lora):
        model = load_model(LAB_MODEL)
        return model, TorchLearner(
            model, TrainConfig(device="cpu"), 1, frozenset({"ref_logp", "old_ref_kl"}), lora=lora
        )

    (model, adapted), (_, plain) = learner(LoraConfig(rank=2)), learner(None)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.05)
    own, start = (each.score([(1, 2, 63)], [(1, 61, 2, 3)]) for each in (adapted, plain))
    assert_close(own.ref_logp, start.logp)
    assert not torch.allclose(own.logp, start.logp, atol=1e-3)
    assert (own.ref_kl > 0).all()
    assert all(".lora_" in name for name in adapted.state())


def test_with_a_critic_a_lag_the_full_kl_and_recomputation(tmp_path):
    tricks = "tricks=[gae, kl_loss: {estimator: full, coef: 1}, stale_rollouts: {every: 2}]"
    plain, recomputed = (
        numbers(train_here(tmp_path / on, *LORA, tricks, "train.steps=3", f"train.activation_checkpointing={on}")[1])
        for on in ("false", "true")
    )
    assert [step["policy/sampler_gap"] > 1e-4 for step in plain[1:]] == [False, True, False]
    assert recomputed[3] == pytest.approx(plain[3], rel=1e-4)


def test_settings_that_cannot_act_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"'lm_head' matches none of .* q_proj"):
        Adapter(load_model(LAB_MODEL), LoraConfig(rank=2, targets=["lm_head"]))
    with pytest.raises(InputError, match=r"off until lora\.rank is set"):
        plan_of(tmp_path, ONE_ARM, "lora.alpha=8")
