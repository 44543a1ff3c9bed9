from pydantic import Field

from ablate.recipe.slots import UpperClip


class ClipHigher(UpperClip):
    """Raise PPO's upper clip bound, so that unlikely tokens can gain more probability in one step.

    Token loss = -min(ratio A, clip(ratio, 0.8, 1 + high) A).

    Source: DAPO, arXiv:2503.14476.
    """

    name = "clip_higher"

    high: float = Field(default=0.28, gt=0)

    def greatest_ratio(self) -> float:
        return 1 + self.high
