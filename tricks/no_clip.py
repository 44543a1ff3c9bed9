from __future__ import annotations

from typing import TYPE_CHECKING

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import OffPolicy, Surrogate

if TYPE_CHECKING:
    from torch import Tensor


class NoClip(Surrogate, OffPolicy):
    """Remove PPO's clipping.

    Token loss = -ratio A. At a ratio of 1 the gradient is the same as in REINFORCE.

    Source: PPO, arXiv:1707.06347, where it is the objective that clipping replaces.
    """

    name = "no_clip"
    needs_advantage = True
    uses_clip_bounds = False

    def token_loss(self, ratio: Tensor, bounds: tuple[float, float], inputs: Inputs) -> Tensor:
        return -inputs.advantages * ratio
