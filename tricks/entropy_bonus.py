from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import TokenPenalty

if TYPE_CHECKING:
    from torch import Tensor


class EntropyBonus(TokenPenalty):
    """Reward the policy for staying uncertain.

    Token loss -= coef x entropy, where the entropy is over the whole vocabulary at the sampling temperature.

    To make it act more, raise its `coef`.

    Source: PPO, arXiv:1707.06347.
    """

    name = "entropy_bonus"

    coef: float = Field(default=0.001, gt=0)

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"entropy"})

    def penalty(self, inputs: Inputs) -> Tensor:
        return -self.coef * inputs.entropy
