from __future__ import annotations

from typing import TYPE_CHECKING

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import OffPolicy, Ratio

if TYPE_CHECKING:
    from torch import Tensor


class SequenceRatio(Ratio, OffPolicy):
    """Give all the tokens of a response one ratio, so that they are clipped together.

    ratio = exp(mean over the response of (logp - old_logp)). Each token's gradient flows through its own logp. This is
    the paper's GSPO-token, which equals GSPO when all the tokens of a response have the same advantage and weight. A
    sequence ratio stays much closer to 1 than a token ratio, so the `gspo` recipe also narrows the clip bounds.

    Source: GSPO, arXiv:2507.18071.
    """

    name = "sequence_ratio"
    needs_advantage = True

    def log_ratio(self, inputs: Inputs) -> Tensor:
        per_token = inputs.logp - inputs.old_logp
        mean = per_token.detach().sum(1, keepdim=True) / inputs.mask.sum(1, keepdim=True).clamp(min=1)
        return mean + (per_token - per_token.detach())
