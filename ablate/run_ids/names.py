"""Finds what a name in the source refers to: a local variable, a definition in some file, or a library."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from ablate.run_ids.codebase import Codebase, SourceFile
from ablate.run_ids.wording import Function, last_name, without_wording

BUILTINS_THAT_ACT = {"eval", "exec", "filter", "map", "next", "setattr"}
UNUSED_IN_RUNS = {"RECIPES", "__all__"}


@dataclass(frozen=True)
class Import:
    module: str
    attribute: str | None = None


@dataclass(frozen=True)
class Dotted:
    """A module, or something inside a library."""

    path: str
    is_library: bool = False
    """Set where the path could be mistaken for one of the user's files."""


class Module:
    def __init__(self, file: SourceFile, users_packages: frozenset[str], *, keep_errors: bool) -> None:
        self.file = file
        # A file called like a library gets the library when it imports that name.
        self._users_packages = users_packages if file.package else users_packages - {file.module}
        tree = without_wording(file.text, keep_errors=keep_errors)
        self.bindings = bindings(tree.body, file.package)
        for node in ast.walk(tree):
            for name in node.names if isinstance(node, ast.Global) else ():
                self.bindings[name] += [node, node]  # Counted as rebound, so never taken for a constant.
        self.registers_subclasses = any(map(_runs_code_for_subclasses, ast.walk(tree)))
        self.effects: list[ast.stmt] = []
        """The top-level statements that may change what other code does, whether or not anything names them."""
        self.definitions: dict[str, tuple[ast.stmt, int]] = {}
        """By name, each other top-level statement, and the number of effects that run before it."""
        for statement in tree.body:
            names = list(bindings([statement], file.package))
            if set(names) & UNUSED_IN_RUNS and len(names) == len(self.bindings[names[0]]) == 1:
                self.definitions[names[0]] = statement, len(self.effects)
            elif self._is_effect(statement, names):
                self.effects.append(statement)
            elif not isinstance(statement, ast.Import | ast.ImportFrom):
                self.definitions |= dict.fromkeys(names, (statement, len(self.effects)))

    def _is_effect(self, statement: ast.stmt, names: list[str]) -> bool:
        if "*" in names or "_" in names:
            return True
        if isinstance(statement, ast.Import | ast.ImportFrom):
            return not all(sole_import(self.bindings[name]) for name in names)
        if _is_optional_import(statement):
            return any(
                self.bindings[name] != binders for name, binders in bindings([statement], self.file.package).items()
            )
        if any(len(self.bindings[name]) > 1 for name in names):
            return True
        if isinstance(statement, ast.Assign):
            stores = [node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store)]
            if any(isinstance(node, ast.Attribute | ast.Subscript) for node in stores):
                return True
        elif not isinstance(statement, Function | ast.ClassDef):
            return True
        return any(map(self._may_be_users_code, _called_at_import(statement)))

    def _may_be_users_code(self, callee: ast.expr) -> bool:
        """A library call such as `re.compile(...)` only makes a value. The user's own code might do anything."""
        while isinstance(callee, ast.Attribute | ast.Call | ast.Subscript):
            callee = callee.func if isinstance(callee, ast.Call) else callee.value
        if not isinstance(callee, ast.Name) or callee.id not in self.bindings:
            return isinstance(callee, ast.Lambda) or getattr(callee, "id", "") in BUILTINS_THAT_ACT
        imported = sole_import(self.bindings[callee.id])
        return not imported or imported.module.partition(".")[0] in self._users_packages


@cache
def modules_of(codebase: Codebase, *, keep_errors: bool) -> dict[str, Module]:
    users_packages = frozenset(file.module.partition(".")[0] for file in codebase if not file.is_shipped)
    return {file.module: Module(file, users_packages, keep_errors=keep_errors) for file in codebase}


@dataclass(frozen=True)
class Global:
    """A top-level name that a file of the codebase defines."""

    module: Module
    name: str


def look_up(modules: dict[str, Module], module: Module, name: str) -> Global | Dotted:
    """What a top-level `name` means in `module`, following imports."""
    if name not in module.bindings:
        return Dotted(f"builtins.{name}", is_library=True)
    imported = sole_import(module.bindings[name])
    return follow(modules, module, imported) if imported else Global(module, name)


def follow(modules: dict[str, Module], importer: Module, imported: Import) -> Global | Dotted:
    # A file called like a library gets the library when it imports that name.
    is_library = not importer.file.package and imported.module.partition(".")[0] == importer.file.module
    target = Dotted(imported.module, is_library)
    return attribute_of(modules, target, imported.attribute) if imported.attribute else target


def attribute_of(modules: dict[str, Module], owner: Dotted, name: str) -> Global | Dotted:
    module = None if owner.is_library else modules.get(owner.path)
    if module and name in module.bindings and sole_import(module.bindings[name]) != Import(owner.path, name):
        return look_up(modules, module, name)
    return Dotted(f"{owner.path}.{name}", owner.is_library)


def sole_import(binders: list[Import | ast.AST]) -> Import | None:
    """The import that a name stands for, if nothing else binds it."""
    first = binders[0]
    return first if isinstance(first, Import) and all(binder == first for binder in binders) else None


def bindings(body: Iterable[ast.AST], package: str) -> dict[str, list[Import | ast.AST]]:
    """For each name that these statements bind in their own scope, everything that binds it."""
    binders: dict[str, list[Import | ast.AST]] = defaultdict(list)
    for node in (node for statement in body for node in same_scope(statement)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name, imported in imported_names(node, package):
                binders[name].append(imported)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            binders[node.id].append(node)
        elif not isinstance(node, ast.alias) and (name := getattr(node, "rest", "") or getattr(node, "name", "")):
            binders[name].append(node)  # A function, a class, `except ... as`, or a pattern's capture.
    return binders


def imported_names(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[tuple[str, Import]]:
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            parents = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            yield alias.asname or alias.name, Import(".".join(filter(None, (*parents, node.module))), alias.name)
        else:
            top = alias.name.partition(".")[0]
            yield (alias.asname, Import(alias.name)) if alias.asname else (top, Import(top))


def same_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, without the bodies of nested functions and classes, or a comprehension's own variables."""
    yield node
    for field, value in ast.iter_fields(node):
        is_inner_body = field == "body" and isinstance(node, Function | ast.Lambda | ast.ClassDef)
        if not is_inner_body and not (field == "target" and isinstance(node, ast.comprehension)):
            for child in value if isinstance(value, list) else [value]:
                yield from same_scope(child) if isinstance(child, ast.AST) else ()


def _called_at_import(statement: ast.AST) -> Iterator[ast.expr]:
    for node in same_scope(statement):
        if isinstance(node, ast.Call):
            yield node.func
        yield from getattr(node, "decorator_list", ())
        if isinstance(node, ast.ClassDef):
            yield from (keyword.value for keyword in node.keywords)  # A metaclass.
            yield from (callee for member in node.body for callee in _called_at_import(member))


def _runs_code_for_subclasses(node: ast.AST) -> bool:
    has_metaclass = isinstance(node, ast.keyword) and node.arg == "metaclass" and last_name(node.value) != "ABCMeta"
    return has_metaclass or (isinstance(node, ast.FunctionDef) and node.name == "__init_subclass__")


def _is_optional_import(statement: ast.stmt) -> bool:
    """`try: import x`, with `except ImportError: x = None` or the like."""
    return isinstance(statement, ast.Try) and all(
        isinstance(node, ast.Try | ast.Import | ast.ImportFrom)
        or (
            isinstance(node, ast.Assign)
            and {type(x) for x in (*node.targets, node.value)} == {ast.Name, ast.Constant}
            and isinstance(node.value, ast.Constant)
        )
        for node in ast.walk(statement)
        if isinstance(node, ast.stmt)
    )
