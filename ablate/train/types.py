"""The values that pass between the loop, the sampler and the learner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

TokenIds = tuple[int, ...]


class DivergedError(ArithmeticError):
    """A NaN or an infinity appeared."""


class StaleWeightsError(RuntimeError):
    """The sampler would sample from another policy than the one being trained."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_k: int | None = None
    top_p: float = 1.0


@dataclass(frozen=True)
class Request:
    prompt: TokenIds
    seeds: tuple[int, ...]
    """One for each completion."""


@dataclass(frozen=True)
class Completion:
    ids: TokenIds
    """With the EOS, if there was one."""
    logp: tuple[float, ...]
    """At the sampling temperature. Over the whole vocabulary, unless the sampler `renormalises`."""
    truncated: bool
    entropy: tuple[float, ...] = ()
    """At each token, over the whole vocabulary, if the sampler can tell."""


@dataclass(frozen=True)
class Scores:
    """[B, T] values for each response token under the current weights, and 0 beyond a response's end."""

    logp: Tensor | None = None
    entropy: Tensor | None = None
    ref_logp: Tensor | None = None
    ref_kl: Tensor | None = None
    values: Tensor | None = None
    cut_logp: Tensor | None = None
    """Renormalised over what top-k and top-p leave."""


@dataclass(frozen=True)
class Batch:
    """Responses that are ready to train on. Tensors are [B] or [B, T], and on the CPU."""

    prompts: tuple[TokenIds, ...]
    responses: tuple[TokenIds, ...]
    mask: Tensor
    groups: Tensor
    truncated: Tensor
    advantages: Tensor
    old_logp: Tensor
    old_entropy: Tensor
    ref_logp: Tensor | None
    max_tokens: int
    state: Mapping[str, Mapping[str, float]] | None = None
    seed: int | None = None
    rewards: Tensor | None = None
    tokens: Tensor | None = None
    sampler_logp: Tensor | None = None
    old_ref_kl: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None
    is_fresh: bool = False
    """Whether the weights are still those of `old_logp`."""
    reuses_sampler_logp: bool = False
    """Whether `old_logp` came from the sampler, instead of from a forward pass of the learner."""

    def take(self, rows: Sequence[int]) -> "Batch":
        """These rows, cut to the longest of their responses."""
        width = max(len(self.responses[row]) for row in rows)
        index = torch.tensor(rows)
        tensors: dict[str, Any] = {
            name: value[index, :width] if value.ndim == 2 else value[index]
            for name, value in self.inputs().items()
            if isinstance(value, Tensor)
        }
        prompts, responses = (tuple(ids[row] for row in rows) for ids in (self.prompts, self.responses))
        return replace(self, prompts=prompts, responses=responses, **tensors)

    def inputs(self) -> dict[str, Any]:
        """The keywords for `Recipe.weights` and `Recipe.loss`."""
        learner_only = ("prompts", "responses", "is_fresh", "reuses_sampler_logp")
        return {name: value for name, value in vars(self).items() if name not in learner_only}


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float
    """Before clipping."""
    norm: float
    """How far the weights moved."""
    empty: bool
    """Whether masking left no token to train on."""
    gap: float
    """The mean distance of `logp` from `old_logp`, over the responses that went through the model."""
