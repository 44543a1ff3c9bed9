from pydantic import Field

from ablate.recipe.slots import LowerClip


class ClipLower(LowerClip):
    """Set PPO's lower clip bound, which limits how much probability a negative-advantage token loses in one step.

    Token loss = -min(ratio A, clip(ratio, 1 - low, 1.2) A). The default equals PPO's usual bound, so set `low` to
    change anything.

    Source: DAPO, arXiv:2503.14476, which decouples the two bounds.
    """

    name = "clip_lower"

    low: float = Field(default=0.2, gt=0, le=1)

    def least_ratio(self) -> float:
        return 1 - self.low
