"""A set of tricks, applied slot by slot."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ablate.errors import InputError
from ablate.recipe import credit, objective, slots
from ablate.recipe.inputs import Inputs, checked
from ablate.recipe.slot_table import SlotTable, ask
from ablate.recipe.tally import Tally
from ablate.recipe.trick import Trick

if TYPE_CHECKING:
    from torch import Tensor


class Recipe:
    """Tricks composed into an objective. Make one with `ablate.compose`.

    With no tricks: advantage = reward, PPO clip at 0.2 on both sides, sequence-level aggregation. Every method takes
    further inputs as keywords (`truncated`, `max_tokens`, `ref_logp`, ...) and ignores those that no trick reads.
    """

    def __init__(self, tricks: Iterable[Trick] = (), *, _tally: Tally | None = None) -> None:
        self._table = SlotTable(tricks, _tally)

    def shape(self, rewards: Any, mask: Any = None, **inputs: Any) -> Tensor:
        """Apply the reward tricks to raw scores: [B] or [B, K] -> [B], or [B, K] if a trick needs several apart."""
        apart = "components" in needs(self)
        parts = credit.shaped_parts(self._table, self._given(rewards=rewards, mask=mask, **inputs), apart=apart)
        return _like(parts if apart and parts.shape[1] > 1 else parts.sum(1), rewards)

    def keep(self, rewards: Any, groups: Any, **inputs: Any) -> Tensor:
        """Which responses are in groups that every filter accepts, from raw scores: [B] or [B, K], [B] -> [B] bool."""
        return credit.kept(self._table, self._given(rewards=rewards, groups=groups, **inputs))

    def advantages(self, rewards: Any, groups: Any, mask: Any, **inputs: Any) -> Tensor:
        """Advantages of a whole batch, from shaped rewards: [B] or [B, K], [B] of ids, [B, T] -> [B, T]."""
        given = self._given(rewards=rewards, groups=groups, mask=mask, **inputs)
        return _like(credit.advantages(self._table, given).detach(), rewards)

    def returns(self, rewards: Any, mask: Any, **inputs: Any) -> Tensor:
        """What the critic should predict, from shaped rewards: [B] or [B, K], [B, T] -> [B, T]."""
        given = credit.with_token_rewards(self._table, self._given(rewards=rewards, mask=mask, **inputs))
        return _like(ask(self._critic().targets, given, like=given.mask).detach().where(given.mask, 0.0), rewards)

    def weights(self, mask: Any, **inputs: Any) -> Tensor:
        """Each token's weight in the loss of a whole mini-batch: [B, T] -> [B, T].

        Where a trick selects tokens for one term of the loss only, there is a third dimension for the terms.
        """
        return objective.weights(self._table, self._given(mask=mask, **inputs))

    def loss(
        self, logp: Tensor, old_logp: Any, advantages: Any, mask: Any, *, weights: Tensor | None = None, **inputs: Any
    ) -> Tensor:
        """The loss of a whole mini-batch or, given some rows of its `weights`, those rows' part of it."""
        given = self._given(logp=logp, old_logp=old_logp, advantages=advantages, mask=mask, **inputs)
        return objective.loss(self._table, given, weights)

    def value_loss(
        self, values: Tensor, old_values: Any, returns: Any, mask: Any, *, weights: Tensor | None = None, **inputs: Any
    ) -> Tensor:
        """The critic's loss, whole or in parts like `loss`."""
        given = self._given(values=values, old_values=old_values, returns=returns, mask=mask, **inputs)
        return objective.value_loss(self._table, self._critic(), given, weights)

    def __iter__(self) -> Iterator[Trick]:
        return iter(self._table.tricks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"Recipe({', '.join(map(str, self))})"

    def _given(self, **inputs: Any) -> Inputs:
        return checked(**inputs).replace(note=self._table.note)

    def _critic(self) -> slots.Critic:
        if not (critics := self._table.of(slots.Critic)):
            raise InputError("no trick in this recipe has a critic.")
        return critics[0]


def measured(recipe: Recipe, tally: Tally | None) -> Recipe:
    """The same recipe, adding clip fractions, ratios and each trick's metric to `tally` as it works."""
    return Recipe(recipe, _tally=tally)


def needs(recipe: Recipe) -> frozenset[str]:
    return frozenset().union(*(trick.needs for trick in recipe))


def round_budget(recipe: Recipe) -> int:
    return min((trick.round_budget() for trick in recipe if isinstance(trick, slots.GroupFilter)), default=1)


def critic_warmup(recipe: Recipe) -> int:
    return sum(trick.warmup_steps() for trick in recipe if isinstance(trick, slots.Critic))


def lagging(recipe: Recipe, step: int) -> dict[str, bool]:
    """Whether the sampler goes into this step with old weights, by the metric of the trick that decides it."""
    return {trick.metric: step > 1 and trick.lags(step) for trick in recipe if isinstance(trick, slots.SamplerLag)}


def rows_with_a_gradient(recipe: Recipe, advantages: Tensor, weights: Tensor) -> list[int]:
    """Of a mini-batch. For any other row, `old_logp` in place of `logp` gives the same loss and metrics."""
    readers = slots.Ratio | slots.Surrogate | slots.Correction | slots.TokenPenalty
    if any(isinstance(trick, readers) and not trick.needs_advantage for trick in recipe):
        return list(range(len(weights)))
    surrogate = weights[..., objective.SURROGATE] if weights.ndim == 3 else weights
    rows: list[int] = ((advantages != 0) & (surrogate != 0)).any(1).nonzero()[:, 0].tolist()
    return rows


def _like(result: Tensor, rewards: Any) -> Tensor:
    """Statistics run in float64. The caller gets float32, unless the rewards came in float64."""
    return result if getattr(rewards, "dtype", None) == result.dtype else result.float()
