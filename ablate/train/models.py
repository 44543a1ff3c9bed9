"""Load a transformers causal LM, and call it with only the arguments that its `forward` accepts."""

import inspect
import re
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from ablate import model_traits
from ablate.train.norms import fuse_norms

CACHE_ARGUMENTS = ("past_key_values", "cache_params", "cache")
QUANTISATION_KEY = r"(?<!\.[kvq])_scale(_inv)?$|\.(scales|SCB|qweight|absmax)$"
OUTPUT_OPTIONS = {
    "return_dict": True,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
}
"""A config may change what the model returns. These values leave its logits as they are."""


def load_model(folder: Path, device: str = "cpu", *, trust_remote_code: bool = False) -> PreTrainedModel:
    model = load_unchanged(folder, eager=model_traits.needs_eager_attention(folder), trusted=trust_remote_code)
    fuse_norms(model)
    return cast(PreTrainedModel, cast(Any, model).to(device))


def load_unchanged(folder: Path, *, eager: bool, trusted: bool) -> PreTrainedModel:
    """Load in fp32 regardless of the saved dtype, because small updates to bf16 weights are lost to rounding."""
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        config=load_config(folder, trusted=trusted),
        attn_implementation="eager" if eager else None,
        dtype=torch.float32,
        trust_remote_code=trusted,
        output_loading_info=True,
    )
    model, info = loaded
    if missing := sorted(info["missing_keys"]):
        raise RuntimeError(f"the model in {folder} lacks {len(missing)} weights, including {missing[0]}.")
    if scales := sorted(key for key in info["unexpected_keys"] if re.search(QUANTISATION_KEY, key)):
        raise RuntimeError(f"the weights in {folder} are quantised, as {scales[0]} shows. Use the bf16 or fp32 ones.")
    # Training mode would enable dropout, so log-probabilities would change between passes even without an update.
    return cast(PreTrainedModel, model.eval())


def load_config(folder: Path, *, trusted: bool) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    for part in (config, config.get_text_config()):
        part.update({name: value for name, value in OUTPUT_OPTIONS.items() if hasattr(part, name)})
    config._attn_implementation = None  # A config may name a kernel that needs a GPU and half precision.
    return config


def save_model(model: PreTrainedModel, folder: Path, state: dict[str, torch.Tensor] | None = None) -> None:
    # Transformers refuses to save some generation configs that it can load. Training used only the stop tokens.
    model.generation_config = GenerationConfig(eos_token_id=model.generation_config.eos_token_id)
    model.save_pretrained(folder, state_dict=state)


def compute_in(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")


def forward(model: PreTrainedModel, input_ids: torch.Tensor, **optional: Any) -> Any:
    """Call the model, passing only the `optional` arguments that its `forward` declares."""
    declared = _arguments(type(model).forward)
    return model(input_ids=input_ids, **{name: value for name, value in optional.items() if name in declared})


def cache_argument(model: PreTrainedModel) -> str | None:
    return next((name for name in CACHE_ARGUMENTS if name in _arguments(type(model).forward)), None)


@cache
def _arguments(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
