from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import OffPolicy, SelectivePenalty
from ablate.tricks import _covariance

if TYPE_CHECKING:
    from torch import Tensor


class KlCov(SelectivePenalty, OffPolicy):
    """Apply a KL penalty to the few tokens whose updates would lower the entropy most.

    Compute cov = (A - mean A)(old_logp - mean old_logp) over the mini-batch. For the `share` of tokens with the highest
    cov, and at least one, token loss += coef x |logp - old_logp|. The published method does not clip, so add no_clip to
    match it.

    To make it act more, raise its `share` or its `coef`.

    Source: "The Entropy Mechanism of RL for Reasoning Language Models", arXiv:2505.22617.
    """

    name = "kl_cov"

    share: float = Field(default=0.0002, gt=0, le=1)
    coef: float = Field(default=0.1, gt=0)

    def choose(self, inputs: Inputs) -> Tensor:
        return _covariance.highest(_covariance.of_tokens(inputs), self.share, inputs.mask)

    def penalty(self, inputs: Inputs) -> Tensor:
        return self.coef * (inputs.logp - inputs.old_logp).abs()
