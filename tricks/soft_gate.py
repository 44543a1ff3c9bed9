from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import OffPolicy, Surrogate

if TYPE_CHECKING:
    from torch import Tensor


class SoftGate(Surrogate, OffPolicy):
    """Replace clipping with a smooth gate, which shrinks a token's gradient as its ratio moves away from 1.

    Token loss = -(4 / tau) sigmoid(tau (ratio - 1)) A, with `tau_pos` where A > 0 and `tau_neg` elsewhere.

    Source: SAPO, arXiv:2511.20347.
    """

    name = "soft_gate"
    needs_advantage = True
    uses_clip_bounds = False

    tau_pos: float = Field(default=1.0, gt=0)
    tau_neg: float = Field(default=1.05, gt=0)

    def token_loss(self, ratio: Tensor, bounds: tuple[float, float], inputs: Inputs) -> Tensor:
        tau = ratio.new_full(ratio.shape, self.tau_pos).where(inputs.advantages > 0, self.tau_neg)
        return -4 / tau * (tau * (ratio - 1)).sigmoid() * inputs.advantages
