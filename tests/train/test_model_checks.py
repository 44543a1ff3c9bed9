"""A model is compared with transformers' reference behaviour before it trains."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import (
    ARCHITECTURES,
    edit_json,
    save_model_that_fails_to_load,
    save_tiny_model,
    train_here,
    with_tokens,
)
from transformers import AutoConfig, AutoModelForCausalLM

from ablate.errors import InputError
from ablate.model_traits import corrections
from ablate.train import models
from ablate.train.learning.policy import Policy
from ablate.train.preflight import preflight
from ablate.train.preflight.model import MAX_PARAMETERS, check_model
from ablate.train.sampling.sampler import TorchSampler
from support import ONE_ARM, plan_of, quick, setup_of


def notes_for(folder, model, *overrides):
    setup = setup_of(plan_of(folder, ONE_ARM, f"model.path={model}", *quick(*overrides)))
    return preflight(setup.config, model, setup.dataset)[1]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_passes_and_fails_once_its_learner_is_off(tmp_path, monkeypatch, architecture):
    check_model(save_tiny_model(tmp_path, architecture), 0, trusted=False)
    monkeypatch.setattr(Policy, "distribution", lambda *given, real=Policy.distribution: real(*given) - 0.01)
    with pytest.raises(InputError, match=r"learner differ by 0\.01"):
        check_model(tmp_path, 0, trusted=False)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen3_moe", {"output_router_logits": True}),
        ("llama", {"return_dict": False}),
        ("llama", {"output_attentions": True, "output_hidden_states": True, "use_cache": False}),
        ("llama", {"attn_implementation": "flash_attention_2"}),
        ("gemma2", {"attn_logit_softcapping": 0.5}),
    ],
    ids=str,
)
def test_a_config_that_changes_what_the_model_does_trains_as_the_reference_would(tmp_path, architecture, changes):
    model = save_tiny_model(tmp_path / "model", architecture)
    edit_json(model / "config.json", **changes)
    assert notes_for(tmp_path, model) == []
    assert train_here(tmp_path, f"model.path={model}")[0].status == "finished"
    assert corrections(model, chat=False) == ["attention"] * (architecture == "gemma2")


def test_soft_capped_attention_is_applied_and_the_check_would_notice_if_it_were_not(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, "gemma2", attn_logit_softcapping=0.5)
    ids, eager = torch.arange(1, 9)[None], AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert torch.equal(models.load_model(tmp_path)(ids).logits, eager(ids).logits)
    monkeypatch.setattr("ablate.model_traits.EAGER_OPTIONS", ())
    with pytest.raises(InputError, match="cannot be trained correctly"):
        check_model(tmp_path, 0, trusted=False)


def test_an_export_that_loads_back_differently_is_refused(tmp_path, monkeypatch):
    def save_rounded(model, folder):
        model.save_pretrained(folder, state_dict={k: v.round(decimals=1) for k, v in model.state_dict().items()})

    monkeypatch.setattr(models, "save_model", save_rounded)
    with pytest.raises(InputError, match="export differ"):
        check_model(save_tiny_model(tmp_path), 0, trusted=False)


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "qwen3_moe"])
def test_a_large_model_is_checked_in_miniature_without_its_weights(tmp_path, monkeypatch, architecture):
    save_tiny_model(tmp_path, architecture, num_hidden_layers=7)
    (tmp_path / "model.safetensors").unlink()
    layers, real = [], TorchSampler.__init__
    monkeypatch.setattr(
        TorchSampler,
        "__init__",
        lambda self, model, ids: (layers.append(len(model.model.layers)), real(self, model, ids))[1],
    )
    check_model(tmp_path, MAX_PARAMETERS + 1, trusted=False)
    assert set(layers) == {4}


def test_a_model_that_is_not_causal_or_not_whole_is_refused(tmp_path):
    edit_json(save_tiny_model(tmp_path / "both_ways", "llama") / "config.json", is_causal=False)
    with pytest.raises(InputError, match="cannot be trained correctly"):
        notes_for(tmp_path, tmp_path / "both_ways")
    with pytest.raises(InputError, match="lacks 9 weights"):
        notes_for(tmp_path, save_model_that_fails_to_load(tmp_path / "broken"))


@pytest.mark.parametrize(
    "changes",
    [
        {"quantization_config": {"quant_method": "fp8"}},
        {"quantization_config": {"load_in_4bit": True}},
        {"text_config": {"quantization_config": {"quant_method": "awq"}}},
        {"quantization": {"group_size": 64, "bits": 4}},
    ],
    ids=json.dumps,
)
def test_a_quantised_model_is_refused_by_the_plan(tmp_path, changes):
    edit_json(save_tiny_model(tmp_path / "model") / "config.json", **changes)
    with pytest.raises(InputError, match=r"model\.path: .* is quantised with"):
        plan_of(tmp_path, ONE_ARM, f"model.path={tmp_path / 'model'}")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_quantised_weights_are_refused_even_if_the_config_does_not_say_so(tmp_path, dtype):
    file = save_tiny_model(tmp_path / "model") / "model.safetensors"
    save_file({name: x.to(dtype) if "mlp" in name else x for name, x in load_file(file).items()}, file)
    with pytest.raises(InputError, match="weights are quantised"):
        notes_for(tmp_path, file.parent)


def test_scales_in_a_pickled_checkpoint_show_that_it_is_quantised(tmp_path):
    file = save_tiny_model(tmp_path / "model") / "model.safetensors"
    torch.save(
        load_file(file) | {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)},
        file.with_name("pytorch_model.bin"),
    )
    file.unlink()
    with pytest.raises(InputError, match="are quantised"):
        notes_for(tmp_path, file.parent)


def test_falcon_with_alibi_passes_and_a_hybrid_too_deep_to_shrink_is_not_refused(tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "vocab_size": 68, "initializer_range": 0.2}
    AutoModelForCausalLM.from_config(
        AutoConfig.for_model("falcon", alibi=True, num_hidden_layers=2, **sizes)
    ).save_pretrained(tmp_path / "falcon")
    check_model(tmp_path / "falcon", 0, trusted=False)
    assert corrections(tmp_path / "falcon", chat=False) == ["attention"]
    AutoConfig.for_model("jamba", num_key_value_heads=1, use_mamba_kernels=False, **sizes).save_pretrained(tmp_path)
    check_model(tmp_path, MAX_PARAMETERS + 1, trusted=False)


def test_a_special_token_that_a_reward_looks_for_but_cannot_see_is_named(tmp_path):
    model = with_tokens(save_tiny_model(tmp_path / "model"), ["<|result|>"])
    (note,) = notes_for(tmp_path, model, r"rewards=[format: {regex: '<\|result\|>'}]")
    assert note.startswith("<|result|> is a special token")


def test_a_sampler_that_computes_another_model_fails_the_first_step(tmp_path, monkeypatch):
    real, other = TorchSampler.__init__, models.load_model(save_tiny_model(tmp_path / "other"))
    monkeypatch.setattr(TorchSampler, "__init__", lambda self, _, *stops, **rest: real(self, other, *stops, **rest))
    monkeypatch.setattr(TorchSampler, "load", lambda self, weights: None)
    with pytest.raises(RuntimeError, match="before any update"):
        train_here(tmp_path)
