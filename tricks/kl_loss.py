from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import TokenPenalty
from ablate.tricks import _kl

if TYPE_CHECKING:
    from torch import Tensor


class KlLoss(TokenPenalty):
    """Add a KL penalty against the reference model, which is the initial policy, to each token's loss.

    Token loss += coef x KL. With d = logp - ref_logp, the estimators are k1 = d, abs = |d|, k2 = d^2 / 2 and
    k3 = exp(-d) + d - 1. `full` is the exact KL over the vocabulary, which the caller passes as `ref_kl`. As a loss,
    k1 has an expected gradient of 0 on on-policy samples, so it does not constrain the policy.

    To make it act more, raise its `coef`.

    Source: GRPO, in DeepSeekMath, arXiv:2402.03300, which uses k3.
    """

    name = "kl_loss"

    coef: float = Field(default=0.001, gt=0)
    estimator: Literal[_kl.Sampled, "full"] = "k3"

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"ref_kl" if self.estimator == "full" else "ref_logp"})

    def penalty(self, inputs: Inputs) -> Tensor:
        if self.estimator == "full":
            return self.coef * inputs.ref_kl
        return self.coef * _kl.estimate(self.estimator, inputs.logp, inputs.ref_logp)
