from __future__ import annotations

from typing import TYPE_CHECKING

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import TokenMask

if TYPE_CHECKING:
    from torch import Tensor


class OverlongFilter(TokenMask):
    """Exclude truncated responses, which have no EOS, from the loss.

    They are removed from both the numerator and the denominator of the loss. Their rewards still count in the mean and
    the std, as in ROLL, unless `in_statistics` is false.

    To make it act more, lower rollout.max_tokens, so that more responses are truncated.

    Source: DAPO, arXiv:2503.14476.
    """

    name = "overlong_filter"
    changes_denominator = True

    in_statistics: bool = True

    def select(self, inputs: Inputs) -> Tensor:
        return ~inputs.truncated

    def counted(self, inputs: Inputs) -> Tensor:
        return inputs.counted if self.in_statistics else ~inputs.truncated
