from __future__ import annotations

from typing import TYPE_CHECKING

from ablate.recipe import moments
from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import Baseline, Scale
from ablate.recipe.trick import Trick

if TYPE_CHECKING:
    from torch import Tensor


class BatchStd(Scale):
    """Divide by the standard deviation of the whole batch's rewards.

    A = A / (std(r over the batch) + 1e-6), with the unbiased std, and 0 where the std is 0. By default the std is taken
    before the baseline is subtracted, as in TRL. With `centered`, it is taken afterwards, at each response's first
    token, as in ScaleRL. The paper does not say which it used. r excludes per-token rewards, because a batch of equal
    scores would otherwise be divided by their noise.

    Source: "Tricks or Traps?", arXiv:2508.08221.
    """

    name = "batch_std"
    cancels_factor = True

    centered: bool = False

    def clash(self, others: tuple[Trick, ...]) -> str | None:
        if self.centered and not any(isinstance(other, Baseline) for other in others):
            return (
                "`centered` takes the std after subtracting the baseline, but the recipe has no baseline. Add one, "
                "such as group_mean."
            )
        return None

    def rescale(self, advantages: Tensor, inputs: Inputs) -> Tensor:
        at_first_token = advantages.gather(1, inputs.mask.int().argmax(1, keepdim=True))[:, 0]
        std = moments.std(at_first_token if self.centered else inputs.components.sum(1), inputs.counted)
        return moments.divide(advantages, std[:, None])
