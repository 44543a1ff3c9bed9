from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from ablate.recipe import moments
from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import GroupFilter

if TYPE_CHECKING:
    from torch import Tensor


class DynamicSampling(GroupFilter):
    """Drop groups whose raw scores are all equal, and sample more until the batch is full.

    Keep a group if std(raw scores) > 0. If the batch is still not full after `max_rounds` rounds of sampling, the run
    ends with the status `starved`.

    To make it act more, use easier or harder data, or a smaller rollout.group_size, so that more groups
    have equal scores.

    Source: DAPO, arXiv:2503.14476.
    """

    name = "dynamic_sampling"
    compares_within_groups = True

    max_rounds: int = Field(default=10, ge=1)

    def accept(self, inputs: Inputs) -> Tensor:
        return moments.varies(inputs.rewards, inputs.groups)

    def round_budget(self) -> int:
        return self.max_rounds
