"""The token covariance helpers shared by clip_cov and kl_cov."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ablate.recipe.inputs import Inputs

if TYPE_CHECKING:
    from torch import Tensor


def of_tokens(inputs: Inputs) -> Tensor:
    """Return (A - mean A)(old_logp - mean old_logp), with one value per unmasked token."""
    advantages, logp = inputs.advantages[inputs.mask].double(), inputs.old_logp[inputs.mask].double()
    return (advantages - advantages.mean()) * (logp - logp.mean())


def highest(scores: Tensor, share: float, mask: Tensor) -> Tensor:
    """Return a [B, T] bool mask of the top `share` of unmasked tokens by score. It selects at least one token."""
    rank = scores.argsort(descending=True, stable=True).argsort()
    return mask.masked_scatter(mask, rank < max(1, int(share * len(scores))))
