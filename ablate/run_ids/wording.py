"""Removes from a syntax tree what is only there to be read: docstrings, annotations and messages."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

LOG_METHODS = {
    *("critical", "debug", "error", "exception", "info", "warn", "warning"),
    *("basicConfig", "print_exc", "setLevel"),
}
LOGGERS = {"log", "logging", "traceback", "warnings"}
# Any other call might have a side effect. `list`, `sum` and `join`, for example, use up an iterator.
PURE_FUNCTIONS = {"abs", "float", "int", "isinstance", "len", "repr", "round", "str", "type"}
PURE_METHODS = {
    *("all", "any", "cpu", "detach", "dim", "item", "max", "mean", "min", "numel", "size", "std", "sum", "tolist"),
    *("format", "get", "getenv", "items", "keys", "lower", "split", "strip"),
}
# Any other decorator might act on the annotations, as pydantic's `validate_call` does.
ANNOTATION_BLIND_DECORATORS = {
    *(
        "abstractmethod",
        "cache",
        "cached_property",
        "classmethod",
        "contextmanager",
        "field_validator",
        "lru_cache",
        "model_validator",
    ),
    *("no_grad", "override", "property", "staticmethod", "wraps"),
}
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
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
        self._in_try = False

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_Expr(self, node: ast.Expr) -> Any:
        if isinstance(node.value, ast.Call) and _is_logging(node.value):
            return self._side_effects(*node.value.args, *node.value.keywords)
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> Any:
        call, node.cause = node.exc, None
        # A lower-case name is a function that builds the error, and may choose its type from the arguments.
        if self._keep_errors or not isinstance(call, ast.Call) or not last_name(call)[:1].isupper():
            return node
        return [*self._side_effects(*call.args, *call.keywords), ast.Raise(call.func, None)]

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        if node.msg and not self._keep_errors and not self._side_effects(node.msg):
            node.msg = None
        return node

    def visit_If(self, node: ast.If) -> Any:
        never_runs = last_name(node.test) == "TYPE_CHECKING" or ast.unparse(node.test) == "__name__ == '__main__'"
        self.generic_visit(node)
        is_empty = not node.body and not node.orelse and not self._side_effects(node.test)
        return node.orelse if never_runs or is_empty else node

    def visit_Try(self, node: ast.Try) -> ast.AST:
        outer, self._in_try = self._in_try, True
        body = ast.Module(node.body, [])
        self.generic_visit(body)
        self._in_try, node.body = outer, []
        self.generic_visit(node)
        node.body = body.body
        for handler in node.handlers:
            if not any(isinstance(each, ast.Name) and each.id == handler.name for each in ast.walk(handler)):
                handler.name = None
        return node

    def _side_effects(self, *message: ast.AST) -> list[ast.stmt]:
        """The parts of a message that must stay, as statements."""
        return [ast.Expr(part) for node in message for part in _impure_parts(node, errors_matter=self._in_try)]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        if self._in_class_body:
            node.annotation = _unquoted(node.annotation)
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
        return None if is_text and is_unread and not self._reads_all and _is_pure(node.value) else node


def _is_logging(call: ast.Call) -> bool:
    if isinstance(call.func, ast.Attribute):
        owner = last_name(call.func.value).strip("_").lower()
        return call.func.attr in LOG_METHODS and (owner in LOGGERS or owner.endswith("logger"))
    files = [last_name(keyword.value) for keyword in call.keywords if keyword.arg == "file"]
    return isinstance(call.func, ast.Name) and call.func.id == "print" and set(files) <= {"stdout", "stderr"}


def _is_pure(node: ast.AST) -> bool:
    return not any(_impure_parts(node, errors_matter=False))


def _impure_parts(node: ast.AST, *, errors_matter: bool) -> Iterator[Any]:
    """Inside `try`, even a lookup has an effect: if it raises, the rest of the block is skipped."""
    is_pure_call = isinstance(node, ast.Call) and last_name(node) in (
        PURE_METHODS if isinstance(node.func, ast.Attribute) else PURE_FUNCTIONS
    )
    acts = isinstance(
        node, ast.Call | ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom | ast.Starred | Comprehension
    )
    may_raise = isinstance(node, ast.Call | ast.Subscript | ast.Attribute | ast.BinOp) or getattr(
        node, "format_spec", None
    )
    parts = [part for child in ast.iter_child_nodes(node) for part in _impure_parts(child, errors_matter=errors_matter)]
    is_conditional = parts and isinstance(node, ast.IfExp | ast.BoolOp)
    yield from [node] if (acts and not is_pure_call) or (errors_matter and may_raise) or is_conditional else parts


def _unquoted(annotation: ast.expr) -> ast.expr:
    """`list["Part"]` as `list[Part]`, so that the class that it names is followed."""
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        with suppress(SyntaxError):
            return ast.parse(annotation.value, mode="eval").body
    elif isinstance(annotation, ast.Subscript) and last_name(annotation) not in ("Literal", "Annotated"):
        annotation.slice = _unquoted(annotation.slice)
    elif isinstance(annotation, ast.Tuple):
        annotation.elts = list(map(_unquoted, annotation.elts))
    return annotation
