from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import Baseline, OffPolicy, Surrogate
from ablate.recipe.trick import Trick

if TYPE_CHECKING:
    from torch import Tensor


class Cispo(Surrogate, OffPolicy):
    """Clip the importance weight instead of the update, so that every token keeps a gradient.

    Token loss = -stopgrad(min(ratio, c)) A logp. The default c matches ScaleRL and TRL.

    Source: CISPO, in MiniMax-M1, arXiv:2506.13585.
    """

    name = "cispo"
    needs_advantage = True
    uses_clip_bounds = False

    c: float = Field(default=5.0, gt=1)

    def caution(self, others: tuple[Trick, ...]) -> str | None:
        if any(isinstance(other, Baseline) for other in others):
            return None
        return (
            "there is no baseline, because listing cispo under `tricks` adds only its loss. For the full method, use "
            "`recipe: cispo`."
        )

    def token_loss(self, ratio: Tensor, bounds: tuple[float, float], inputs: Inputs) -> Tensor:
        return -ratio.detach().clamp(max=self.c) * inputs.advantages * inputs.logp
