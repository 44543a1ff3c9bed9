"""What the training loop needs from a sampler and from a learner."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from ablate.recipe.recipe import Recipe
from ablate.train.types import Batch, Completion, Request, Sampling, Scores, TokenIds, Update


class Sampler(Protocol):
    renormalises: bool
    """Whether its log-probabilities are those after top-k and top-p."""
    largest_gap: float
    """A mean distance from the learner's log-probabilities that only other weights can explain."""

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """For each request, one completion for each of its seeds."""

    def rest(self) -> None:
        """Leave the memory to the learner until the next call."""

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Sample from these weights from now on."""


class Learner(Protocol):
    def score(
        self,
        prompts: Sequence[TokenIds],
        responses: Sequence[TokenIds],
        cut: Sampling | None = None,
        *,
        policy: bool = True,
    ) -> Scores:
        """Without `policy`, only what the reference and the critic have to say."""

    def update(self, minibatch: Batch, recipe: Recipe, lr: float) -> Update:
        """Make one optimizer step."""

    def update_critic(self, minibatch: Batch, recipe: Recipe, lr: float) -> Update: ...

    def hold(self) -> None:
        """Where the sampler may lag, set a copy of the current weights aside for it."""

    def weights(self, *, held: bool = False) -> Iterable[tuple[str, Tensor]]:
        """The current ones or, if asked and there are any, those that were set aside."""

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint saves, and loads in place."""

    def save(self, folder: Path) -> None:
        """Write a model folder that `from_pretrained` loads."""
