from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import Critic
from ablate.recipe.trick import Workload

if TYPE_CHECKING:
    from torch import Tensor


class Gae(Critic):
    """Subtract a learned critic's value of each token, by generalised advantage estimation.

    d = r + gamma V(next token) - V(token), and A = d + gamma lam A(next token). V is 0 after the last token, even if
    the response was truncated. The critic's target is R = A + V, and its loss is
    0.5 max((v - R)^2, (clip(v, old v - value_clip, old v + value_clip) - R)^2), aggregated like the policy loss. The
    critic's learning rate is train.critic_lr. For the first `warmup` steps, only the critic is trained.

    Source: GAE, arXiv:1506.02438, and PPO, arXiv:1707.06347.
    """

    name = "gae"

    gamma: float = Field(default=1.0, gt=0, le=1)
    lam: float = Field(default=1.0, ge=0, le=1)
    value_clip: float | None = Field(default=0.5, gt=0)
    warmup: int = Field(default=0, ge=0)

    def misfit(self, workload: Workload) -> str | None:
        if self.warmup >= workload.steps:
            return (
                f"its warmup of {self.warmup} steps covers all of train.steps ({workload.steps}), so the policy would "
                "never be trained."
            )
        return None

    def warmup_steps(self) -> int:
        return self.warmup

    def subtract(self, inputs: Inputs) -> Tensor:
        values = inputs.values.detach().double()
        advantages = values.new_zeros(values.shape)
        next_value = next_advantage = values.new_zeros(len(values))
        for position in reversed(range(values.shape[1])):
            td_error = inputs.token_rewards[:, position] + self.gamma * next_value - values[:, position]
            is_token = inputs.mask[:, position]
            advantages[:, position] = next_advantage = (td_error + self.gamma * self.lam * next_advantage).where(
                is_token, next_advantage
            )
            next_value = values[:, position].where(is_token, next_value)
        return advantages

    def targets(self, inputs: Inputs) -> Tensor:
        return self.subtract(inputs) + inputs.values

    def value_loss(self, inputs: Inputs) -> Tensor:
        error = (inputs.values - inputs.returns).square()
        if self.value_clip is None:
            return error / 2
        clipped_values = inputs.values.clamp(inputs.old_values - self.value_clip, inputs.old_values + self.value_clip)
        clipped_error = (clipped_values - inputs.returns).square()
        inputs.note("critic/clipped", clipped_error > error, inputs.mask)
        return error.maximum(clipped_error) / 2
