"""Means and standard deviations that are exact for a constant group."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

EPSILON = 1e-6


def centre(values: Tensor, counted: Tensor, groups: Tensor | None = None) -> Tensor:
    """Subtract from each value the mean of its group's counted values. With no `groups`, the batch is one group."""
    groups = counted.long() * 0 if groups is None else groups
    # Shifting by the group's minimum makes equal rewards exactly 0, which leaves no rounding error to amplify.
    minimum = values.new_zeros(len(values)).scatter_reduce(
        0, groups[counted], values[counted], "amin", include_self=False
    )
    shifted = (values - minimum[groups]).where(counted, 0.0)
    mean = total(shifted, groups) / total(counted.to(values.dtype), groups).clamp(min=1)
    return (shifted - mean).where(counted, 0.0)


def std(values: Tensor, counted: Tensor, groups: Tensor | None = None) -> Tensor:
    """For each value, the unbiased standard deviation of its group's counted values."""
    groups = counted.long() * 0 if groups is None else groups
    squares = total(centre(values, counted, groups).square(), groups)
    return (squares / (total(counted.to(values.dtype), groups) - 1).clamp(min=1)).sqrt()


def divide(advantages: Tensor, spread: Tensor) -> Tensor:
    """Return advantages / (spread + 1e-6), or 0 where the spread is 0."""
    return (advantages / (spread + EPSILON)).where(spread != 0, 0.0)


def total(values: Tensor, groups: Tensor) -> Tensor:
    """For each value, the sum over its group."""
    return values.new_zeros(len(values)).index_add(0, groups, values)[groups]


def whiten(values: Tensor, counted: Tensor) -> Tensor:
    """(x - mean) / sqrt(unbiased variance + 1e-8) over the counted values, and 0 elsewhere."""
    centred = centre(values.flatten(), counted.flatten()).view(values.shape)
    return centred / (centred.square().sum() / (counted.sum() - 1).clamp(min=1) + 1e-8).sqrt()


def varies(values: Tensor, groups: Tensor) -> Tensor:
    """For each value, whether its group contains at least two different values."""
    return std(values, groups >= 0, groups) != 0
