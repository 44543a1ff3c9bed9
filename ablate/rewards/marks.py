"""The input and output types of a reward."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from ablate.tasks.problem import Problem

Fault = Literal["error", "timeout"]
FORMATTED = "grader/formatted"


@dataclass(frozen=True)
class Attempt:
    problem: Problem
    response: str
    ids: tuple[int, ...] = ()
    step: int = 0
    """Training steps completed so far."""


@dataclass(frozen=True)
class Mark:
    """One reward's result for one response."""

    score: float | None
    """None after a fault, or if the reward does not apply to this response."""
    extras: dict[str, float] = field(default_factory=dict)
    fault: Fault | None = None
    message: str = ""


@dataclass(frozen=True)
class Scorer:
    score: Callable[[list[Attempt]], list[Mark]]
    batch_size: int | None = 1
    """The number of attempts that `score` takes per call. None means the whole batch."""


def one_by_one(score: Callable[[Attempt], Mark]) -> Scorer:
    return Scorer(lambda attempts: list(map(score, attempts)))


def failure(error: BaseException, location: str = "") -> Mark:
    return Mark(None, fault="error", message=f"{type(error).__name__}: {' '.join(str(error).split()):.300}{location}")


def timeout(seconds: float) -> Mark:
    return Mark(None, fault="timeout", message=f"no result in {seconds:g} s (the reward's `seconds` limit)")
