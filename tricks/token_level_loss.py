from __future__ import annotations

from typing import TYPE_CHECKING

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import Aggregation

if TYPE_CHECKING:
    from torch import Tensor


class TokenLevelLoss(Aggregation):
    """Give every token the same weight. By default, every response has the same weight instead.

    Loss = sum(token losses) / count(unmasked tokens), over the whole mini-batch.

    Source: DAPO, arXiv:2503.14476.
    """

    name = "token_level_loss"

    def weigh(self, kept: Tensor, inputs: Inputs) -> Tensor:
        return kept / kept.sum().clamp(min=1)
