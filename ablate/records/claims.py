"""The results that a sweep expects, declared before it runs. docs/claims.md describes the fields."""

from typing import Annotated, Literal

from pydantic import Field

from ablate.values import Value

Place = dict[str, str | bool | int | float]
"""Selects cells by the values of some of the keys under `across`."""


class Expectation(Value):
    arm: str
    direction: Literal["higher", "lower", "same"]
    against: str | None = None
    where: Place = Field(default_factory=dict)
    minus: Place = Field(default_factory=dict)
    metric: str | None = None
    measure: Literal["score", "mean", "drawdown"] = "score"
    clipped_words: list[str] = Field(default_factory=list)
    margin: Annotated[float, Field(gt=0)] | None = None
    untestable: dict[str, str] = Field(default_factory=dict)

    def quantity(self, default_metric: str) -> str:
        """The name of the quantity that is measured in each run. It is also a key in scores.jsonl."""
        if self.clipped_words:
            return f"share of clipped tokens that are {', '.join(self.clipped_words)}"
        metric = self.metric or default_metric
        return metric if self.measure == "score" else f"{self.measure} of {metric}"


class Claim(Value):
    title: str
    finding: str = ""
    expect: list[Expectation] = Field(min_length=1)
