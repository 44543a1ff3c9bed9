"""The public API for custom tricks: the slot classes to subclass, and the `Inputs` that their methods receive."""

from ablate.recipe.inputs import Inputs
from ablate.recipe.slots import (
    Aggregation,
    Baseline,
    Correction,
    Critic,
    GroupFilter,
    LowerClip,
    Ratio,
    RewardTerm,
    RewardTransform,
    SamplerLag,
    Scale,
    SelectivePenalty,
    Surrogate,
    TokenMask,
    TokenPenalty,
    TokenReward,
    UpperClip,
)

__all__ = [
    "Aggregation",
    "Baseline",
    "Correction",
    "Critic",
    "GroupFilter",
    "Inputs",
    "LowerClip",
    "Ratio",
    "RewardTerm",
    "RewardTransform",
    "SamplerLag",
    "Scale",
    "SelectivePenalty",
    "Surrogate",
    "TokenMask",
    "TokenPenalty",
    "TokenReward",
    "UpperClip",
]
