from __future__ import annotations

from typing import TYPE_CHECKING

from ablate.recipe import moments
from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import Scale

if TYPE_CHECKING:
    from torch import Tensor


class Whiten(Scale):
    """Normalise the batch's token advantages to a mean of 0 and a variance of 1.

    A = (A - mean(A)) / sqrt(var(A) + 1e-8), over the tokens of the batch, with the unbiased variance. A long response
    therefore counts for more than a short one.

    Source: REINFORCE++, arXiv:2501.03262.
    """

    name = "whiten"
    cancels_shift = True
    cancels_factor = True

    def rescale(self, advantages: Tensor, inputs: Inputs) -> Tensor:
        return moments.whiten(advantages, inputs.mask & inputs.counted[:, None])
