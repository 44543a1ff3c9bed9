"""Removes from a syntax tree what is only there to be read: docstrings, annotations and messages."""

import ast
from typing import Any

LOG_METHODS = {"debug", "info", "warning", "warn", "error", "exception", "critical"}
LOGGERS = {"logging", "logger", "log", "warnings"}
# A message that calls anything else might have a side effect, so it stays.
HARMLESS_CALLS = {
    *("abs", "float", "int", "len", "list", "max", "min", "repr", "round", "sorted", "str", "type"),
    *("format", "item", "join", "mean", "std", "sum", "tolist"),
}
# Any other decorator might act on the annotations, as pydantic's `validate_call` does.
ANNOTATION_BLIND_DECORATORS = {
    *("abstractmethod", "cache", "cached_property", "classmethod", "field_validator", "lru_cache", "model_validator"),
    *("no_grad", "override", "property", "staticmethod", "wraps"),
}
Function = ast.FunctionDef | ast.AsyncFunctionDef


def without_wording(source: str, *, keep_errors: bool) -> ast.Module:
    """`keep_errors` keeps the arguments of exceptions, for code that catches one and reads it."""
    tree: ast.Module = _Remover(keep_errors).visit(ast.parse(source))
    return tree


def last_name(node: ast.AST) -> str:
    """The `c` of `c`, `a.b.c`, `a.c(...)` and `a.c[...]`."""
    if isinstance(node, ast.Call | ast.Subscript):
        return last_name(node.func if isinstance(node, ast.Call) else node.value)
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


class _Remover(ast.NodeTransformer):
    def __init__(self, keep_errors: bool) -> None:
        self._keep_errors = keep_errors
        self._in_class_body = False

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) or _is_logging(node.value) else self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        call = node.exc
        # A lower-case name is a function that builds the error, and may choose its type from the arguments.
        is_class = isinstance(call, ast.Call) and last_name(call)[:1].isupper()
        if isinstance(call, ast.Call) and is_class and not self._keep_errors and _has_harmless_arguments(call):
            node.exc = call.func
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        if node.msg and not self._keep_errors and _is_harmless(node.msg):
            node.msg = None
        return node

    def visit_If(self, node: ast.If) -> Any:
        never_runs = last_name(node.test) == "TYPE_CHECKING" or ast.unparse(node.test) == "__name__ == '__main__'"
        self.generic_visit(node)
        is_empty = not node.body and not node.orelse and _is_harmless(node.test)
        return node.orelse if never_runs or is_empty else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        if self._in_class_body:
            return node  # Dataclasses and pydantic models act on these.
        return node.value and ast.Assign([node.target], node.value)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return self._visit_scope(node)

    def visit_FunctionDef(self, node: Function) -> ast.AST:
        if all(last_name(decorator) in ANNOTATION_BLIND_DECORATORS for decorator in node.decorator_list):
            node.returns = None
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
        self._visit_scope(node)
        _UnreadTextRemover(node).generic_visit(node)
        return node

    visit_AsyncFunctionDef = visit_FunctionDef  # noqa: N815

    def _visit_scope(self, node: ast.ClassDef | Function) -> ast.AST:
        outer, self._in_class_body = self._in_class_body, isinstance(node, ast.ClassDef)
        self.generic_visit(node)
        self._in_class_body = outer
        return node


class _UnreadTextRemover(ast.NodeTransformer):
    """Removes `message = "..."` once the `raise` that read it has lost its arguments."""

    def __init__(self, function: Function) -> None:
        nodes = list(ast.walk(function))
        self._read = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store)}
        self._read |= {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
        self._read |= {last_name(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
        self._reads_all = bool(self._read & {"locals", "vars", "eval", "exec"})

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        is_text = isinstance(node.value, ast.JoinedStr) or isinstance(getattr(node.value, "value", None), str)
        is_unread = all(isinstance(target, ast.Name) and target.id not in self._read for target in node.targets)
        return None if is_text and is_unread and not self._reads_all and _is_harmless(node.value) else node


def _is_logging(node: ast.expr) -> bool:
    if not isinstance(node, ast.Call) or not _has_harmless_arguments(node):
        return False
    if isinstance(node.func, ast.Attribute):
        return node.func.attr in LOG_METHODS and last_name(node.func.value).strip("_").lower() in LOGGERS
    files = [last_name(keyword.value) for keyword in node.keywords if keyword.arg == "file"]
    return isinstance(node.func, ast.Name) and node.func.id == "print" and set(files) <= {"stdout", "stderr"}


def _has_harmless_arguments(call: ast.Call) -> bool:
    return all(map(_is_harmless, (*call.args, *call.keywords)))


def _is_harmless(node: ast.AST) -> bool:
    return not any(
        isinstance(each, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom)
        or (isinstance(each, ast.Call) and last_name(each) not in HARMLESS_CALLS)
        for each in ast.walk(node)
    )
