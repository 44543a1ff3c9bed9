"""From scores to advantages: the slots that act on a whole batch, before any update."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ablate.errors import InputError
from ablate.recipe import moments, slots
from ablate.recipe.inputs import Inputs
from ablate.recipe.slot_table import SlotTable, ask

if TYPE_CHECKING:
    from torch import Tensor


def shaped_parts(table: SlotTable, given: Inputs, *, apart: bool) -> Tensor:
    """[B, K]: the transformed score, or if `apart` each of its components, and then each added term."""
    import torch

    parts = list(given.components.unbind(1)) if apart else [given.rewards]
    for transform in table.of(slots.RewardTransform):
        parts = [ask(transform.transform, given.replace(rewards=part), like=part).double() for part in parts]
        table.note(transform.metric, torch.stack(parts).sum(0) != given.rewards)
    for term in table.of(slots.RewardTerm):
        parts.append(ask(term.term, given, like=given.rewards).double())
        table.note(term.metric, parts[-1] != 0)
    return torch.stack(parts, 1)


def kept(table: SlotTable, given: Inputs) -> Tensor:
    remaining = given.groups >= 0
    for group_filter in table.of(slots.GroupFilter):
        accepted = ask(group_filter.accept, given, like=given.rewards).bool()
        if moments.varies(accepted.double(), given.groups).any():
            raise InputError(
                f"{group_filter.name} must accept whole groups. To drop single responses, use a TokenMask."
            )
        table.note(group_filter.metric, ~accepted)
        remaining = remaining & accepted
    return remaining


def advantages(table: SlotTable, given: Inputs) -> Tensor:
    given = with_token_rewards(table, given)
    given = given.replace(counted=given.groups >= 0)
    for token_mask in table.of(slots.TokenMask):
        given = given.replace(counted=given.counted & ask(token_mask.counted, given, like=given.rewards))
    result = given.to_go
    for baseline in table.of(slots.Baseline):
        result = ask(baseline.subtract, given, like=given.mask)
        table.note(baseline.metric, ((result != given.to_go) & given.mask).any(1))
    for scale in table.of(slots.Scale):
        unscaled, result = result, ask(scale.rescale, result, given, like=given.mask)
        table.note(scale.metric, ((result != unscaled) & given.mask).any(1))
    return result.where(given.mask, 0.0)


def with_token_rewards(table: SlotTable, given: Inputs) -> Inputs:
    """Adds `token_rewards` and `to_go`, and makes `rewards` each response's total."""
    mask = given.mask
    added = given.rewards.new_zeros(mask.shape)
    for trick in table.of(slots.TokenReward):
        own = ask(trick.token_reward, given, like=mask).detach()
        table.note(trick.metric, own != 0, mask)
        added = added + own.where(mask, 0.0)
    is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return given.replace(
        rewards=given.rewards + added.sum(1),
        token_rewards=added + given.rewards[:, None].where(is_last, 0.0),
        to_go=given.rewards[:, None] + added.flip(1).cumsum(1).flip(1),
    )
