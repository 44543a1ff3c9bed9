"""Trace a tiny model's decoding step, so that its operations can be replayed without Python overhead."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.jit import TracerWarning, optimized_execution  # type: ignore[attr-defined]
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer

from ablate.train import models

MAX_PARAMETERS = 5_000_000
"""Larger models are not traced, because Python overhead is a smaller part of their time."""
# The first file branches on the query length, which is always 1. The second checks its arguments' shapes.
HARMLESS_BRANCHES = {("integrations", "sdpa_attention.py"), ("nn", "functional.py")}

Step = Callable[[tuple[Tensor, ...], Tensor, Tensor, Tensor, tuple[Tensor, ...]], Tensor]
"""Maps (weights, tokens, positions, 4-D mask, each layer's keys and values with a free last position) to logits."""


def weights(model: PreTrainedModel) -> tuple[Tensor, ...]:
    return (*model.parameters(), *model.buffers())


@torch.inference_mode(False)
@torch.no_grad()
def trace_step(model: PreTrainedModel) -> Step | None:
    """Return the traced step, or None if it does not reproduce the model's logits bit for bit."""
    is_tiny = model.device.type == "cpu" and model.num_parameters() <= MAX_PARAMETERS
    takes_the_mask = model.config._attn_implementation == "sdpa"  # Eager attention would add its booleans.
    if not is_tiny or not takes_the_mask or models.cache_argument(model) != "past_key_values":
        return None
    try:
        traced = _record(model)
        return traced if traced and all(_matches_model(traced, model, rows, 4 + rows) for rows in (1, 5)) else None
    except Exception:  # If tracing fails for this model or torch version, the untraced call still works.
        return None


def _record(model: PreTrainedModel) -> Step | None:
    def step(
        _: Sequence[Tensor], tokens: Tensor, positions: Tensor, mask: Tensor, kv_tensors: Sequence[Tensor]
    ) -> Tensor:
        cache = DynamicCache()
        cache.layers = [_BorrowedLayer(*pair) for pair in zip(kv_tensors[::2], kv_tensors[1::2], strict=True)]
        return _logits(model, tokens, position_ids=positions, attention_mask=mask, past_key_values=cache)

    example, cache = _example(model, rows=3, length=4)
    if any(type(layer) is not DynamicLayer for layer in cache.layers):
        return None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traced = torch.jit.trace(step, example, check_trace=False)
    # Tracing would freeze a branch that depends on a value, as in dynamic RoPE.
    branches = {Path(warning.filename).parts[-2:] for warning in caught if issubclass(warning.category, TracerWarning)}

    def replay(*arguments: Any) -> Tensor:
        with optimized_execution(False):  # Fused operations would round differently.
            logits: Tensor = traced(*arguments)
        return logits

    return replay if branches <= HARMLESS_BRANCHES else None


def _matches_model(traced: Step, model: PreTrainedModel, rows: int, length: int) -> bool:
    example, cache = _example(model, rows, length)
    _, tokens, positions, mask, _ = example
    mask[1:, ..., 0] = False  # Every row but the first is padded.
    expected = _logits(
        model, tokens, position_ids=positions, attention_mask=mask[:, 0, 0].long(), past_key_values=cache
    )
    return torch.equal(traced(*example), expected)


def _example(model: PreTrainedModel, rows: int, length: int) -> tuple[tuple[Any, ...], Any]:
    """Example arguments for a step, and the model's own cache before that step."""
    ids = torch.arange(rows * length).view(rows, length) % model.config.vocab_size
    cache = models.forward(model, ids[:, :-1], use_cache=True).past_key_values
    kv_tensors = [
        torch.nn.functional.pad(tensor, (0, 0, 0, 1)) for layer in cache.layers for tensor in (layer.keys, layer.values)
    ]
    positions, mask = torch.full((rows, 1), length - 1), torch.ones(rows, 1, 1, length, dtype=torch.bool)
    return (weights(model), ids[:, -1:], positions, mask, tuple(kv_tensors)), cache


def _logits(model: PreTrainedModel, tokens: Tensor, **context: Any) -> Tensor:
    logits: Tensor = models.forward(model, tokens, use_cache=True, logits_to_keep=1, **context).logits
    return logits[:, -1]


class _BorrowedLayer(DynamicLayer):
    """A cache layer that writes into the last position of tensors owned by the caller."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values = self._tensors = keys, values
        self.is_initialized = True

    def get_seq_length(self) -> int:
        return self._tensors[0].shape[2] - 1

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for tensor, states in zip(self._tensors, (key_states, value_states), strict=True):
            tensor[:, :, -1:] = states
        return self._tensors
