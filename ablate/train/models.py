"""Load a transformers causal LM, and call it with only the arguments that its `forward` accepts."""

import inspect
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from ablate.train.norms import fuse_norms

CACHE_ARGUMENTS = ("past_key_values", "cache_params", "cache")


def load_model(folder: Path, device: str = "cpu", *, trust_remote_code: bool = False) -> PreTrainedModel:
    """Load in fp32 regardless of the saved dtype, because small updates to bf16 weights are lost to rounding."""
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=trust_remote_code, output_loading_info=True
    )
    model, info = loaded
    if missing := sorted(info["missing_keys"]):
        raise RuntimeError(f"the model in {folder} lacks {len(missing)} weights, including {missing[0]}.")
    fuse_norms(model)
    # Training mode would enable dropout, so log-probabilities would change between passes even without an update.
    return cast(PreTrainedModel, model.to(device).eval())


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
