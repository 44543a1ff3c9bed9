"""Facts about a function that can be read off its definition."""

import ast

from ablate.run_ids import names
from ablate.run_ids.wording import Function


def parameters(arguments: ast.arguments) -> dict[str, tuple[str, ast.arg, ast.expr | None]]:
    """By name and in order: how each is passed, its node, and its default."""
    count = len(arguments.posonlyargs) + len(arguments.args)
    defaults = iter([*[None] * (count - len(arguments.defaults)), *arguments.defaults, *arguments.kw_defaults])
    named = [
        (kind, x, next(defaults)) for kind in ("posonlyargs", "args", "kwonlyargs") for x in getattr(arguments, kind)
    ]
    variadic = [(kind, x, None) for kind in ("vararg", "kwarg") if (x := getattr(arguments, kind))]
    return {node.arg: (kind, node, default) for kind, node, default in (*named, *variadic)}


def assigned_names(function: Function) -> set[str]:
    nonlocals = {name for node in ast.walk(function) if isinstance(node, ast.Nonlocal) for name in node.names}
    return nonlocals | set(names.bindings(function.body, ""))


def may_read_variables_after_return(function: Function | ast.Lambda) -> bool:
    """Through a closure, or in a `finally` block."""
    return any(
        isinstance(node, Function | ast.Lambda | ast.GeneratorExp) or getattr(node, "finalbody", None)
        for node in ast.walk(function)
        if node is not function
    )


def may_change_a_tensor_in_place(function: Function | ast.Lambda) -> bool:
    return any(
        isinstance(node, ast.AugAssign)
        or (isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load))
        or (isinstance(node, ast.Attribute) and node.attr.endswith("_"))
        for node in ast.walk(function)
    )
