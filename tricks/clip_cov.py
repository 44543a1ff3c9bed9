from __future__ import annotations

from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import TokenMask
from ablate.tricks import _covariance

if TYPE_CHECKING:
    from torch import Tensor


class ClipCov(TokenMask):
    """Drop a few of the tokens whose updates would lower the entropy most.

    Compute cov = (A - mean A)(old_logp - mean old_logp) over the mini-batch, and drop random tokens among those with
    low < cov < high. The number dropped is `share` of all the mini-batch's tokens, and at least one. Dropped tokens
    still count in the loss's denominator, and keep their penalties.

    To make it act more, raise its `share`, or widen the range from `low` to `high`.

    Source: "The Entropy Mechanism of RL for Reasoning Language Models", arXiv:2505.22617.
    """

    name = "clip_cov"
    changes_denominator = False

    share: float = Field(default=0.0002, gt=0, le=1)
    low: float = 1.0
    high: float = 5.0

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low ({self.low}) must be less than high ({self.high}).")
        return self

    def select(self, inputs: Inputs) -> Tensor:
        mask, cov = inputs.mask, _covariance.of_tokens(inputs)
        eligible = (self.low < cov) & (cov < self.high)
        sampled = _covariance.highest(inputs.uniform(self.name, cov).where(eligible, -1.0), self.share, mask)
        return ~(sampled & mask.masked_scatter(mask, eligible))
