from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import OffPolicy, Surrogate

if TYPE_CHECKING:
    from torch import Tensor


class DualClip(Surrogate, OffPolicy):
    """Cap the loss of a token with a negative advantage, which PPO leaves unbounded as its ratio grows.

    Token loss = min(PPO's loss, -c A) where A < 0. verl always applies this cap.

    To make it act more, lower its `c`, or raise train.epochs, train.minibatches or train.lr.

    Source: dual-clip PPO, arXiv:1912.09729.
    """

    name = "dual_clip"
    needs_advantage = True
    uses_clip_bounds = True

    c: float = Field(default=3.0, gt=1)

    def token_loss(self, ratio: Tensor, bounds: tuple[float, float], inputs: Inputs) -> Tensor:
        advantages = inputs.advantages
        return -advantages * ratio.clamp(bounds[0], self.c).where(advantages < 0, ratio.clamp(max=bounds[1]))
