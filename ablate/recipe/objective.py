"""From advantages to a loss: the slots that act on a mini-batch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ablate.errors import InputError
from ablate.recipe import slots
from ablate.recipe.inputs import Inputs
from ablate.recipe.slot_table import SlotTable, ask

if TYPE_CHECKING:
    from torch import Tensor

LARGEST_LOG_RATIO = 20.0  # Keeps exp() finite, so that a clipped token's zero gradient is not 0 x inf.
NOTICEABLE = 1e-3  # A smaller relative change may be rounding, and does not count as a trick's act.
SURROGATE, EVERY_TOKEN = 0, 1  # The first two layers of weights. Each selective penalty has one more.


def weights(table: SlotTable, given: Inputs) -> Tensor:
    """[B, T], or [B, T, layers] where the terms of the loss do not all cover the same tokens."""
    import torch

    counted = _selected(table, [each for each in table.of(slots.TokenMask) if each.changes_denominator], given)
    given = given.replace(mask=counted)
    trained = _selected(table, _selectors(table), given)
    kept = counted.double()
    result = sequence_level = kept / kept.sum(1, keepdim=True).clamp(min=1) / counted.any(1).sum().clamp(min=1)
    for aggregation in table.of(slots.Aggregation):
        result = ask(aggregation.weigh, kept, given, like=kept).double()
        table.note(aggregation.metric, ~result.isclose(sequence_level, rtol=1e-9, atol=0), trained)
    if not _is_layered(table):
        return result.where(trained, 0.0).float()
    chosen = [counted & ask(each.choose, given, like=kept) for each in table.of(slots.SelectivePenalty)]
    return result[..., None].where(torch.stack([trained, counted, *chosen], -1), 0.0).float()


def loss(table: SlotTable, given: Inputs, token_weights: Tensor | None) -> Tensor:
    layers = _layers(table, given, token_weights)
    # A response's ratio may need all of its tokens, so only whole responses are blanked.
    given = given.only(given.mask & (layers != 0).any(2).any(1, keepdim=True))
    live = layers[..., SURROGATE] != 0
    losses = _surrogate(table, _ratio(table, given, live), given, live)
    for correction in table.of(slots.Correction):
        factor = ask(correction.factor, given, like=live).detach()
        table.note(correction.metric, (factor - 1).abs() > NOTICEABLE, live)
        losses = losses * factor
    total = _weighted_sum(losses, layers[..., SURROGATE])
    own_layer = {each.name: EVERY_TOKEN + 1 + index for index, each in enumerate(table.of(slots.SelectivePenalty))}
    for trick in table.of(slots.TokenPenalty):
        penalty, own = ask(trick.penalty, given, like=live), layers[..., own_layer.get(trick.name, EVERY_TOKEN)]
        table.note(trick.metric, (penalty != 0) & (own != 0) & penalty.requires_grad, layers[..., EVERY_TOKEN] != 0)
        total = total + _weighted_sum(penalty, own)
    return total


def value_loss(table: SlotTable, critic: slots.Critic, given: Inputs, token_weights: Tensor | None) -> Tensor:
    if token_weights is None:  # The selectors do not apply to the critic, so their inputs are not asked for.
        choosers = [*table.of(slots.SelectivePenalty), *_selectors(table)]
        table = SlotTable([trick for trick in table.tricks if trick not in choosers], None)
    own = _layers(table, given, token_weights)[..., EVERY_TOKEN]
    given = given.replace(mask=own != 0).only(own != 0)
    return _weighted_sum(ask(critic.value_loss, given, like=own), own)


def _selectors(table: SlotTable) -> list[slots.TokenMask]:
    return [each for each in table.of(slots.TokenMask) if not each.changes_denominator]


def _is_layered(table: SlotTable) -> bool:
    has_other_terms = table.of(slots.TokenPenalty) or table.of(slots.Critic)
    return bool(table.of(slots.SelectivePenalty) or (_selectors(table) and has_other_terms))


def _selected(table: SlotTable, masks: list[slots.TokenMask], given: Inputs) -> Tensor:
    remaining = given.mask
    for token_mask in masks:
        selected = ask(token_mask.select, given, like=given.mask).bool()
        table.note(token_mask.metric, ~selected, given.mask)
        remaining = remaining & selected
    return remaining


def _layers(table: SlotTable, given: Inputs, token_weights: Tensor | None) -> Tensor:
    """[B, T, layers], and 0 off the mask."""
    found = weights(table, given) if token_weights is None else token_weights.to(given.mask.device)
    depth = EVERY_TOKEN + 1 + len(table.of(slots.SelectivePenalty))
    expected = [*given.mask.shape, *([depth] if _is_layered(table) else [])]
    if list(found.shape) != expected:
        raise InputError(f"weights has shape {list(found.shape)}, but this mask and recipe need {expected}.")
    return (found if found.ndim == 3 else found[..., None].expand(-1, -1, depth)).where(given.mask[..., None], 0.0)


def _weighted_sum(values: Tensor, token_weights: Tensor) -> Tensor:
    return (values.where(token_weights != 0, 0.0) * token_weights).sum()


def _ratio(table: SlotTable, given: Inputs, live: Tensor) -> Tensor:
    log_ratio = per_token = given.logp - given.old_logp
    live = live & (given.advantages != 0)  # A trainer may spare itself the others' log-probabilities.
    for trick in table.of(slots.Ratio):
        log_ratio = ask(trick.log_ratio, given, like=live)
        table.note(trick.metric, (log_ratio - per_token).abs() > NOTICEABLE, live)
    ratio = log_ratio.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).exp()
    table.note("policy/ratio", ratio, live)
    table.note("policy/kl", per_token.detach().double().expm1() - per_token.detach(), live)
    return ratio


def _surrogate(table: SlotTable, ratio: Tensor, given: Inputs, live: Tensor) -> Tensor:
    advantages = given.advantages
    low, high = usual_low, usual_high = slots.DEFAULT_BOUNDS
    for lower in table.of(slots.LowerClip):
        low = lower.least_ratio()
        table.note(lower.metric, (advantages < 0) & ((ratio < low) != (ratio < usual_low)), live)
    for upper in table.of(slots.UpperClip):
        high = upper.greatest_ratio()
        table.note(upper.metric, (advantages > 0) & ((ratio > high) != (ratio > usual_high)), live)
    below, above = (advantages < 0) & (ratio < low), (advantages > 0) & (ratio > high)
    losses = clipped = -advantages * ratio.where(~(below | above), ratio.detach().clamp(low, high))
    for surrogate in table.of(slots.Surrogate):
        losses = ask(surrogate.token_loss, ratio, (low, high), given, like=live)
        if table.tally is not None and losses.requires_grad:
            table.note(surrogate.metric, _gradients_differ(losses, clipped, given.logp), live)
    if table.tally is not None and all(surrogate.uses_clip_bounds for surrogate in table.of(slots.Surrogate)):
        for name, cut in (("clip/lower", below), ("clip/upper", above)):
            table.note(name, cut, live)
            if hasattr(given, "tokens"):
                table.tally.count(name, given.tokens[cut & live].tolist())
    return losses


def _gradients_differ(first: Tensor, second: Tensor, logp: Tensor) -> Tensor:
    """Two surrogates can differ in value on every token and still make the same update."""
    import torch

    one, other = (torch.autograd.grad(each.sum(), logp, retain_graph=True)[0] for each in (first, second))
    return ~one.isclose(other, rtol=NOTICEABLE, atol=0)
