"""What a screen measures while the baseline trains."""

from typing import Any

from ablate.config import RunConfig
from ablate.values import Value


class Candidate(Value):
    name: str
    key: str
    config: RunConfig
    hashed: dict[str, Any]
    """The ingredients of its runs' ids."""
    against: str | None
    """The earlier candidate that it is compared with, if that is not the baseline."""


class Screening(Value):
    steps: list[int]
    """The numbers of completed steps after which to measure."""
    candidates: list[Candidate]
