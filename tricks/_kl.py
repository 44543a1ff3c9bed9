"""Estimators of KL(policy

reference) that use only the sampled token.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

Sampled = Literal["k1", "abs", "k2", "k3"]


def estimate(estimator: Sampled, logp: Tensor, ref_logp: Tensor) -> Tensor:
    log_ratio = logp - ref_logp
    match estimator:
        case "k1":
            return log_ratio
        case "abs":
            return log_ratio.abs()
        case "k2":
            return log_ratio.square() / 2
        case "k3":
            clamped = log_ratio.clamp(min=-20)  # Keeps one outlier token from overflowing the loss.
            return (-clamped).expm1() + clamped
