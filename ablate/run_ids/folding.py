"""The pieces of an outline, and the simplifications that apply once a parameter's value is known."""

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, collection: item in collection,
    ast.NotIn: lambda item, collection: item not in collection,
}
# The operand that leaves the other one as it is: on the left, and on the right.
NEUTRAL_OPERANDS: dict[type[ast.operator], tuple[int | None, int]] = {
    ast.Add: (0, 0),
    ast.Sub: (None, 0),
    ast.Mult: (1, 1),
    ast.Div: (None, 1),
    ast.Pow: (None, 1),
}


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any
    is_parameter: bool = False
    """Whether it stands for a parameter at its default. `x * 1` is simplified only then."""


@dataclass(frozen=True, eq=False)
class Variable:
    """A local variable. An outline numbers them in order of appearance, so their names do not count."""

    is_shared: bool = False
    """Whether something may read it after its function has returned."""


def is_literal(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def unary(op: ast.unaryop, operand: object) -> object:
    if isinstance(operand, Constant) and isinstance(op, ast.Not):
        return Constant(not operand.value, operand.is_parameter)
    if isinstance(operand, Constant) and isinstance(op, ast.USub) and type(operand.value) in (int, float):
        return Constant(-operand.value, operand.is_parameter)
    return [type(op).__name__, operand]


def binary(left: object, op: ast.operator, right: object) -> object:
    neutral_left, neutral_right = NEUTRAL_OPERANDS.get(type(op), (None, None))
    for operand, neutral, other in ((right, neutral_right, left), (left, neutral_left, right)):
        is_number = isinstance(operand, Constant) and type(operand.value) in (int, float)
        # Multiplying turns a mask into numbers, and adding two masks is a logical or.
        is_mask = isinstance(other, list) and other[0] in ("Compare", "Invert", "BitAnd", "BitOr", "BitXor")
        if (
            isinstance(operand, Constant)
            and not is_mask
            and is_number
            and operand.is_parameter
            and operand.value == neutral
        ):
            return Constant(other.value, is_parameter=True) if isinstance(other, Constant) else other
    return [type(op).__name__, left, right]


def comparison(operands: list[object], ops: list[ast.cmpop]) -> object:
    left, right, op = operands[0], operands[1], ops[0]
    if len(ops) == 1 and isinstance(left, Constant) and isinstance(right, Constant):
        if isinstance(op, ast.Is | ast.IsNot) and (right.value is None or type(right.value) is bool):
            return Constant((left.value is right.value) == isinstance(op, ast.Is))
        try:
            return Constant(COMPARISONS[type(op)](left.value, right.value))
        except (KeyError, TypeError):
            pass  # It is left for Python to decide.
    return ["Compare", [type(each).__name__ for each in ops], operands]


def without_needless_names(block: list[Any]) -> list[Any]:
    """Drops `x = x`, and turns `x = E; return x` into `return E`. Both are left where a branch was folded away."""
    block = [each for each in block if not (each[0] == "Assign" and each[1] == [each[2]] and _is_variable(each[2]))]
    match block[-2:]:
        case [["Assign", [Variable() as target], value], ["Return", result]] if (
            result is target and not target.is_shared
        ):
            return without_needless_names([*block[:-2], ["Return", value]])
    return block


def _is_variable(outline: object) -> bool:
    return isinstance(outline, Variable)
