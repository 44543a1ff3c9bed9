from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import TokenReward
from ablate.recipe.trick import Workload
from ablate.tricks import _kl

if TYPE_CHECKING:
    from torch import Tensor


class KlReward(TokenReward):
    """Subtract a KL penalty against the reference model, which is the initial policy, from each token's reward.

    Token reward = -coef x KL(sampling policy, reference), with the same estimators as kl_loss. A baseline that compares
    responses sees the sum of each response's token rewards. Otherwise, a token's advantage includes the token rewards
    from that token onwards. With a `target`, the coefficient adapts after each step:
    coef *= 1 + clip(kl / target - 1, -0.2, 0.2) x responses / horizon, where kl is each response's mean token KL,
    averaged over the responses.

    To make it act more, raise its `coef`.

    Source: Ziegler et al., arXiv:1909.08593.
    """

    name = "kl_reward"

    coef: float = Field(default=0.001, gt=0)
    estimator: Literal[_kl.Sampled, "full"] = "k1"
    target: float | None = Field(default=None, gt=0)
    horizon: int = Field(default=10_000, gt=0)

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"old_ref_kl" if self.estimator == "full" else "ref_logp"})

    def misfit(self, workload: Workload) -> str | None:
        if self.target and 0.2 * workload.responses >= self.horizon:
            return f"one step of {workload.responses} responses could reduce coef to 0 or below. Raise its `horizon`."
        return None

    def first_state(self) -> dict[str, float]:
        return {"coef": self.coef} if self.target else {}

    def next_state(self, state: dict[str, float], metrics: dict[str, float]) -> dict[str, float]:
        if not self.target or "kl_reward/kl" not in metrics:
            return state
        error = min(0.2, max(-0.2, metrics["kl_reward/kl"] / self.target - 1))
        return {"coef": state["coef"] * (1 + error * metrics["kl_reward/responses"] / self.horizon)}

    def token_reward(self, inputs: Inputs) -> Tensor:
        coef = inputs.state[self.name]["coef"] if self.target else self.coef
        if self.estimator == "full":
            kl = inputs.old_ref_kl.double()
        else:
            kl = _kl.estimate(self.estimator, inputs.old_logp.double(), inputs.ref_logp.double())
        inputs.note("kl_reward/kl", kl.sum(1) / inputs.mask.sum(1).clamp(min=1))
        inputs.note("kl_reward/coef", kl.new_tensor(coef))
        inputs.note("kl_reward/responses", kl.new_tensor(len(kl)))
        return -coef * kl
