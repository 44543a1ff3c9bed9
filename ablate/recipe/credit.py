"""Turn scores into advantages. These slots act on the whole batch, before any update."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ablate.errors import InputError
from ablate.recipe import moments, slots
from ablate.recipe.inputs import Inputs
from ablate.recipe.slot_table import SlotTable, call_trick

if TYPE_CHECKING:
    from torch import Tensor


def shaped_parts(table: SlotTable, inputs: Inputs, *, keep_components: bool) -> Tensor:
    """Return the parts of the shaped reward, as [B, K].

    The transformed score comes first, as one column per component if `keep_components`. Each added term follows.
    """
    import torch

    parts = list(inputs.components.unbind(1)) if keep_components else [inputs.rewards]
    for transform in table.of(slots.RewardTransform):
        parts = [call_trick(transform.transform, inputs.replace(rewards=part), like=part).double() for part in parts]
        table.note(transform.metric, torch.stack(parts).sum(0) != inputs.rewards)
    for term in table.of(slots.RewardTerm):
        parts.append(call_trick(term.term, inputs, like=inputs.rewards).double())
        table.note(term.metric, parts[-1] != 0)
    return torch.stack(parts, 1)


def accepted_responses(table: SlotTable, inputs: Inputs) -> Tensor:
    remaining = inputs.groups >= 0
    for group_filter in table.of(slots.GroupFilter):
        accepted = call_trick(group_filter.accept, inputs, like=inputs.rewards).bool()
        if moments.varies(accepted.double(), inputs.groups).any():
            raise InputError(
                f"{group_filter.name} must accept whole groups. To drop single responses, use a TokenMask."
            )
        table.note(group_filter.metric, ~accepted)
        remaining = remaining & accepted
    return remaining


def advantages(table: SlotTable, inputs: Inputs) -> Tensor:
    inputs = with_token_rewards(table, inputs)
    inputs = inputs.replace(counted=inputs.mask.any(1))
    for token_mask in table.of(slots.TokenMask):
        inputs = inputs.replace(counted=inputs.counted & call_trick(token_mask.counted, inputs, like=inputs.rewards))
    result = inputs.to_go
    for baseline in table.of(slots.Baseline):
        result = call_trick(baseline.subtract, inputs, like=inputs.mask)
        table.note(baseline.metric, ((result != inputs.to_go) & inputs.mask).any(1))
    for scale in table.of(slots.Scale):
        unscaled, result = result, call_trick(scale.rescale, result, inputs, like=inputs.mask)
        table.note(scale.metric, ((result != unscaled) & inputs.mask).any(1))
    return result.where(inputs.mask, 0.0)


def with_token_rewards(table: SlotTable, inputs: Inputs) -> Inputs:
    """Add `token_rewards` and `to_go` to the inputs, and replace `rewards` with each response's total reward."""
    mask = inputs.mask
    added_rewards = inputs.rewards.new_zeros(mask.shape)
    for trick in table.of(slots.TokenReward):
        trick_rewards = call_trick(trick.token_reward, inputs, like=mask).detach()
        table.note(trick.metric, trick_rewards != 0, mask)
        added_rewards = added_rewards + trick_rewards.where(mask, 0.0)
    is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return inputs.replace(
        rewards=inputs.rewards + added_rewards.sum(1),
        token_rewards=added_rewards + inputs.rewards[:, None].where(is_last, 0.0),
        to_go=inputs.rewards[:, None] + added_rewards.flip(1).cumsum(1).flip(1),
    )
