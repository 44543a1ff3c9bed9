from __future__ import annotations

from typing import TYPE_CHECKING

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import Baseline

if TYPE_CHECKING:
    from torch import Tensor


class GreedyBaseline(Baseline):
    """Subtract the reward of the greedy response to the same prompt.

    A = r - r(greedy response). The greedy response gets the same reward transform and reward terms as the others. It is
    not trained on, but it counts towards the number of generated tokens.

    Source: ReMax, arXiv:2310.10505.
    """

    name = "greedy_baseline"
    cancels_shift = True

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"greedy_rewards"})

    def subtract(self, inputs: Inputs) -> Tensor:
        return inputs.to_go - inputs.greedy_rewards[:, None]
