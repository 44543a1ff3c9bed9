"""What `search` and `tune` may vary, and their budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, model_validator

from ablate.spec.designs import MakeLayer
from ablate.spec.yaml_nodes import Node
from ablate.values import Value

DEFAULT_TRIALS = 20


class Budget(Value):
    trials: int | None = Field(default=None, ge=1, le=10_000)
    seeds: int = Field(default=2, ge=1, le=100)
    parallel: int = Field(default=4, ge=1)
    prune: bool = True


class SearchRange(Value):
    """Of whole numbers if both ends are written as such."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be less than high, and above 0 on a log scale.")
        return self

    def __repr_name__(self) -> str:
        return "Range"  # The repr is hashed into the names of stored Optuna studies.


@dataclass(frozen=True)
class Space:
    budget: Budget
    dimensions: dict[str, SearchRange | list[Any]]
    nodes: dict[str, Node]

    @property
    def grid_size(self) -> float:
        return math.prod(len(each) if isinstance(each, list) else math.inf for each in self.dimensions.values())

    @property
    def trials(self) -> int:
        """A grid is tried once through, unless the budget is smaller."""
        asked = self.budget.trials or (DEFAULT_TRIALS if math.isinf(self.grid_size) else self.grid_size)
        return int(min(asked, self.grid_size))

    def settings(self, values: Mapping[str, Any]) -> dict[str, Node]:
        """Chosen values, as if they were written where their dimensions are."""
        return {key: Node(value, self.nodes[key].origin, str(value)) for key, value in values.items()}


def read_space(node: Node, layer: MakeLayer, fixed: set[str]) -> Space:
    """`fixed` holds the keys that the command line, the cells or the arms set."""
    entries = dict(node.mapping([*Budget.model_fields, "space"]))
    nodes = entries.pop("space", Node(None, node.origin)).mapping()
    if not nodes:
        raise node.error("give a `space`, as in `space: {train.lr: {low: 1e-6, high: 1e-4, log: true}}`.")
    space = Space(Node(entries, node.origin).build(Budget), {key: _dimension(nodes[key]) for key in nodes}, nodes)
    for key, dimension in space.dimensions.items():
        if key.startswith(("eval", "data.eval", "data.validation")):
            raise nodes[key].error("every trial must be scored alike, so this cannot be searched.")
        if key in fixed:
            raise nodes[key].error("an arm, `across` or the command line sets this too, and one would undo the other.")
        for value in dimension if isinstance(dimension, list) else _ends(dimension):
            layer(space.settings({key: value}))
    return space


def _dimension(node: Node) -> SearchRange | list[Any]:
    if isinstance(node.value, dict):
        return node.build(SearchRange)
    values = [item.plain() for item in node.items()]
    if len(values) < 2 or any(isinstance(value, dict | list) for value in values) or len(set(values)) < len(values):
        raise node.error("should be {low: L, high: H}, or a list of two or more different single values.")
    return values


def _ends(span: SearchRange) -> list[float]:
    whole = isinstance(span.low, int) and isinstance(span.high, int)
    return [end if whole else float(end) for end in (span.low, span.high)]
