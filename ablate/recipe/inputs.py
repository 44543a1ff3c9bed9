"""What a trick may read."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ablate.errors import InputError, unknown
from ablate.seeds import derive_seed

if TYPE_CHECKING:
    from torch import Tensor

DIFFERENTIABLE = ("logp", "entropy", "ref_kl", "values")
FIXED = ("old_logp", "old_entropy", "old_ref_kl", "old_values", "ref_logp", "sampler_logp", "advantages", "returns")
PER_TOKEN = (*DIFFERENTIABLE, *FIXED)
REWARDS = ("rewards", "greedy_rewards")
PER_RESPONSE = (*REWARDS, "groups", "truncated", "lengths")
PLAIN = ("max_tokens", "state", "seed")
KEYWORDS = (*PER_TOKEN, *PER_RESPONSE, *PLAIN, "mask", "tokens")
REFERENCE_INPUTS = frozenset({"ref_logp", "ref_kl", "old_ref_kl"})
ON_REQUEST = REFERENCE_INPUTS | {"entropy", "greedy_rewards", "components", "values", "held_weights"}


class MissingInputError(AttributeError):
    """A trick read an input that the caller did not pass."""


class Inputs:
    """The checked tensors of one call, for B responses of at most T tokens. Token values are 0 off the mask."""

    mask: Tensor
    """[B, T] bool: the response's tokens."""
    tokens: Tensor
    """[B, T] int64: their ids."""
    rewards: Tensor
    """[B] float64. From the baseline on, with the token rewards added."""
    components: Tensor
    """[B, K] float64: the rewards before they were summed."""
    token_rewards: Tensor
    """[B, T] float64, with the response's own reward on its last token."""
    to_go: Tensor
    """[B, T] float64: the sum of `token_rewards` from each token on."""
    greedy_rewards: Tensor
    """[B] float64: the shaped reward of the greedy response to the same prompt."""
    groups: Tensor
    """[B] int64, from 0 without gaps."""
    truncated: Tensor
    """[B] bool: cut off without EOS."""
    lengths: Tensor
    """[B] generated tokens. By default, the mask's count."""
    counted: Tensor
    """[B] bool: the responses that count in means and standard deviations."""
    max_tokens: int
    state: dict[str, dict[str, float]]
    """Each trick's own, by its name."""
    seed: int
    note: Callable[..., None]
    """`note(name, values, where=None)` records the mean of `values` as a metric of the step."""
    logp: Tensor
    old_logp: Tensor
    sampler_logp: Tensor
    """[B, T], on the same footing as `old_logp`: the two are equal when sampler and learner agree."""
    advantages: Tensor
    ref_logp: Tensor
    ref_kl: Tensor
    """[B, T] KL(policy || reference) over the whole vocabulary."""
    entropy: Tensor
    old_entropy: Tensor
    old_ref_kl: Tensor
    values: Tensor
    old_values: Tensor
    returns: Tensor

    def __init__(self, **given: Any) -> None:
        vars(self).update({name: value for name, value in given.items() if value is not None})

    def replace(self, **changes: Any) -> Inputs:
        return Inputs(**{**vars(self), **changes})

    def only(self, tokens: Tensor) -> Inputs:
        """Zero every token value outside `tokens`, so that a NaN there reaches neither loss nor gradient."""
        return self.replace(**{name: x.where(tokens, 0.0) for name, x in vars(self).items() if name in PER_TOKEN})

    def uniform(self, stream: str, like: Tensor) -> Tensor:
        """Draws from [0, 1) in the shape of `like`: from a stream under `seed`, or else from torch's generator."""
        import torch

        seed = vars(self).get("seed")
        generator = None if seed is None else torch.Generator().manual_seed(derive_seed(seed, stream))
        return torch.rand(like.shape, generator=generator, dtype=torch.float64).to(like.device)

    if not TYPE_CHECKING:  # Hidden from mypy, which would otherwise accept any attribute.

        def __getattr__(self, name):
            raise (MissingInputError if name in KEYWORDS else AttributeError)(name, name=name)


def checked(**given: Any) -> Inputs:
    """Convert a caller's arguments, and refuse shapes that would broadcast into a wrong number."""
    import torch

    for name in given:
        if name not in KEYWORDS:
            raise InputError(unknown("input", name, KEYWORDS))
    values = {name: value for name, value in given.items() if value is not None}
    plain = {name: values.pop(name, None) for name in PLAIN}
    device = next((value.device for value in values.values() if isinstance(value, torch.Tensor)), None)
    if "groups" in values:
        values["groups"] = _number_groups(values["groups"])
    tensors = {
        name: torch.as_tensor(value, device=device, dtype=torch.float64 if name in REWARDS else None)
        for name, value in values.items()
    }
    if (rewards := tensors.get("rewards")) is not None:
        plain["components"] = rewards if rewards.ndim == 2 else rewards[..., None]
    tensors |= {name: tensors[name].sum(1) for name in REWARDS if name in tensors and tensors[name].ndim == 2}
    _check_shapes(tensors)
    for name, tensor in tensors.items():
        if name in ("mask", "truncated"):
            tensors[name] = tensor.bool()
        elif name in PER_TOKEN and tensor.dtype != torch.float64:
            tensors[name] = tensor.float()
    tensors |= {name: tensors[name].detach() for name in FIXED if name in tensors}
    inputs = Inputs(**tensors, **plain)
    if "mask" not in tensors:
        return inputs
    return inputs.replace(lengths=tensors.get("lengths", inputs.mask.sum(1))).only(inputs.mask)


def _number_groups(ids: Any) -> list[int]:
    numbers: dict[Any, int] = {}
    if getattr(ids, "ndim", 1) != 1:
        raise InputError(f"groups must have shape [B], but has {list(ids.shape)}.")
    return [numbers.setdefault(id_, len(numbers)) for id_ in (ids.tolist() if hasattr(ids, "tolist") else ids)]


def _check_shapes(tensors: dict[str, Tensor]) -> None:
    anchor = "mask" if "mask" in tensors else next(iter(tensors))
    for name, tensor in tensors.items():
        rank, layout = (1, "[B]") if name in PER_RESPONSE else (2, "[B, T]")
        expected = tensors[anchor].shape[:rank]
        if tensor.ndim != rank or tensor.shape[: len(expected)] != expected:
            beside = "" if name == anchor else f" while {anchor} has {list(tensors[anchor].shape)}"
            raise InputError(f"{name} must have shape {layout}, but has {list(tensor.shape)}{beside}.")
