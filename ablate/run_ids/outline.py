"""Reduces code to an outline: nested lists that are equal only for code that computes the same thing.

An outline holds what its starting points can reach, and nothing else. Where the source does not show what is reached,
as with `globals()`, the outline says so in `is_dynamic`.
"""

import ast
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel

from ablate.run_ids import folding, functions, names
from ablate.run_ids.folding import Constant, Variable
from ablate.run_ids.names import Dotted, Global, Import, Module
from ablate.run_ids.wording import ANNOTATION_BLIND_DECORATORS, Comprehension, Function, last_name

DYNAMIC_NAMES = (
    *(f"builtins.{name}" for name in ("__import__", "eval", "exec", "globals", "locals", "vars")),
    *("importlib", "inspect", "sys._getframe", "sys.modules"),
)
DYNAMIC_ATTRIBUTES = {"__annotations__", "__code__", "__defaults__", "__globals__", "__kwdefaults__", "__subclasses__"}
READS_ALL_FIELDS = {"to_spec", *dir(BaseModel)}
READS_ERRORS = {"exc_info", "exception", "format_exc", "format_exception", "return_exceptions"}


@dataclass(frozen=True)
class Self:
    """The `self` of a trick's method."""

    defaults: Mapping[str, object]


@dataclass(frozen=True)
class Scope:
    module: Module
    variables: ChainMap[str, object] = field(default_factory=ChainMap)
    is_class: bool = False
    changes_in_place: bool = False

    def enter(self, variables: Mapping[str, object]) -> "Scope":
        return replace(self, variables=self.variables.new_child(dict(variables)), is_class=False)


class Outliner:
    def __init__(self, modules: dict[str, Module]) -> None:
        self.modules = modules
        self.definitions: list[object] = []
        """Of everything reached, in order of first use."""
        self.attributes: set[str] = set()
        """Every attribute name in the code reached."""
        self.is_dynamic = False
        self.reads_an_error = False
        self.passes_self_on = False
        self._numbers: dict[Hashable, int] = {}
        self._caught_errors: list[object] = []

    def reference(self, target: Global | Dotted) -> object:
        if isinstance(target, Dotted):
            return self._library_name(target)
        if target.name not in target.module.definitions:
            return ["Global", self.label(target.module), target.name]  # The module's effects give it its value.
        statement, effects_before = target.module.definitions[target.name]
        if isinstance(statement, ast.Assign) and [type(each) for each in statement.targets] == [ast.Name]:
            try:
                if folding.is_literal(value := ast.literal_eval(statement.value)):
                    return Constant(value)
            except (ValueError, TypeError):
                pass  # It is computed.
        if self._is_new(key := statement):
            self.definitions[self._numbers[key]] = [effects_before, self.node(statement, Scope(target.module))]
        return ["Definition", target.name, self._numbers[key]]

    def label(self, module: Module) -> str:
        """The first file's name does not count."""
        return "" if module is next(iter(self.modules.values())) else module.file.module

    def call_with_defaults(self, target: Global, known: Mapping[str, Constant], keywords: Sequence[str]) -> object:
        """A function whose `known` parameters have been replaced by their values."""
        function, effects_before = target.module.definitions[target.name]
        assert isinstance(function, Function)
        if self._is_new(key := (function, tuple(known), tuple(keywords))):
            outline = self.function(function, Scope(target.module), known, keywords)
            self.definitions[self._numbers[key]] = [effects_before, outline]
        return ["Function", self._numbers[key]]

    def constant_defaults(self, target: object) -> dict[str, Constant] | None:
        """Of an undecorated function, the parameters that have a constant default and are never assigned to."""
        if not isinstance(target, Global):
            return None
        function, _ = target.module.definitions.get(target.name, (None, 0))
        if not isinstance(function, Function) or function.decorator_list or function.args.vararg:
            return None
        assigned, scratch = functions.assigned_names(function), Outliner(self.modules)
        defaults = {
            name: scratch.node(default, Scope(target.module))
            for name, (_, _, default) in functions.parameters(function.args).items()
            if default and name not in assigned
        }
        return {name: replace(x, is_parameter=True) for name, x in defaults.items() if isinstance(x, Constant)}

    def function(
        self,
        node: Function | ast.Lambda,
        scope: Scope,
        known: Mapping[str, object] | None = None,
        keywords: Sequence[str] | None = None,
    ) -> object:
        """`keywords` are the parameters whose names matter to the callers. By default all of them do."""
        body = node.body if isinstance(node.body, list) else [ast.Return(node.body)]
        parameters, known = functions.parameters(node.args), known or {}
        own_nodes = [each for statement in body for each in names.same_scope(statement)]
        is_shared = functions.may_read_variables_after_return(node)
        variables: dict[str, object] = {
            name: names.sole_import(binders) or Variable(is_shared)
            for name, binders in names.bindings(body, scope.module.file.package).items()
        }
        for declaration in (each for each in own_nodes if isinstance(each, ast.Global | ast.Nonlocal)):
            for name in declaration.names:
                variables[name] = scope.variables.get(name) if isinstance(declaration, ast.Nonlocal) else None
        variables |= {name: Variable(is_shared) for name in parameters} | dict(known)
        signature = [
            [
                kind,
                name if keywords is None or name in keywords else None,
                variables[name],
                self.node([default, argument.annotation], scope),
            ]
            for name, (kind, argument, default) in parameters.items()
            if name not in known
        ]
        inner = replace(scope.enter(variables), changes_in_place=functions.may_change_a_tensor_in_place(node))
        is_generator = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in own_nodes)
        outside = self.node([getattr(node, "decorator_list", None), getattr(node, "returns", None)], scope)
        return [type(node).__name__, is_generator, outside, signature, self.block(body, inner)]

    def method(self, node: Function, scope: Scope, defaults: Mapping[str, object]) -> object:
        """A trick's method, in which `self.NAME` is replaced by its value for each name in `defaults`."""
        first = next(iter(functions.parameters(node.args)), None)
        is_bound = not any(getattr(each, "id", "") in ("staticmethod", "classmethod") for each in node.decorator_list)
        self.passes_self_on |= any(last_name(each) not in ANNOTATION_BLIND_DECORATORS for each in node.decorator_list)
        if first and is_bound and first not in functions.assigned_names(node) and not node.args.vararg:
            return self.function(node, scope, {first: Self(defaults)})
        self.passes_self_on |= is_bound
        return self.function(node, scope)

    def block(self, statements: Sequence[ast.stmt], scope: Scope) -> list[Any]:
        outlines: list[Any] = []
        waiting = list(statements)
        while waiting and not (outlines and outlines[-1][0] in ("Return", "Raise")):
            statement = waiting.pop(0)
            if isinstance(statement, ast.If):
                if isinstance(test := self.node(statement.test, scope), Constant):
                    waiting[:0] = statement.body if test.value else statement.orelse
                else:
                    outlines.append(
                        ["If", test, self.block(statement.body, scope), self.block(statement.orelse, scope)]
                    )
            elif outline := self.node(statement, scope):
                outlines.append(outline)
        return folding.without_needless_names(outlines)

    def node(self, node: Any, scope: Scope) -> Any:
        match node:
            case [ast.stmt(), *_]:
                return self.block(node, scope)
            case list():
                return [self.node(item, scope) for item in node]
            case ast.Constant():
                return Constant(node.value)
            case ast.Name() | ast.Attribute():
                return self._value(self.resolve(node, scope))
            case ast.Call():
                return self._call(node, scope)
            case ast.UnaryOp():
                return folding.unary(node.op, self.node(node.operand, scope))
            case ast.BinOp():
                return folding.binary(self.node(node.left, scope), node.op, self.node(node.right, scope))
            case ast.Compare():
                return folding.comparison(self.node([node.left, *node.comparators], scope), node.ops)
            case ast.BoolOp():
                first = self.node(node.values[0], scope)
                if isinstance(first, Constant) and bool(first.value) == isinstance(node.op, ast.Or):
                    return first
                rest = self.node(ast.BoolOp(node.op, node.values[1:]) if node.values[2:] else node.values[1], scope)
                return rest if isinstance(first, Constant) else [type(node.op).__name__, first, rest]
            case ast.IfExp():
                if isinstance(test := self.node(node.test, scope), Constant):
                    return self.node(node.body if test.value else node.orelse, scope)
                return ["IfExp", test, self.node([node.body, node.orelse], scope)]
            case ast.Tuple():
                items = self.node(node.elts, scope)
                is_constant = all(isinstance(item, Constant) for item in items)
                return Constant(tuple(item.value for item in items)) if is_constant else ["Tuple", items]
            case ast.Assign():
                # `y = x * 1` makes a copy, which matters if x or y is then changed in place.
                is_new_value = scope.changes_in_place and isinstance(node.value, ast.BinOp)
                targets, value = [self._target(each, scope) for each in node.targets], self.node(node.value, scope)
                return ["Assign", targets, ["New", value] if is_new_value else value]
            case ast.AugAssign():
                target = self._target(node.target, scope)
                result = folding.binary(target, node.op, self.node(node.value, scope))
                return None if result is target else ["AugAssign", target, result]
            case ast.Return():
                return ["Return", self.node(node.value, scope)]
            case ast.Import() | ast.ImportFrom():
                return self._import(node, scope)
            case ast.Lambda():
                return self.function(node, scope)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                return ["Def", self._bound(node.name, scope), self.function(node, scope)]
            case ast.ClassDef():
                header = self.node([node.bases, node.keywords, node.decorator_list], scope)
                return [
                    "Class",
                    node.name,
                    self._bound(node.name, scope),
                    header,
                    self.block(node.body, replace(scope, is_class=True)),
                ]
            case ast.ExceptHandler(name=str(name)):
                self._caught_errors.append(self._bound(name, scope))
                return ["Except", self.node(node.type, scope), self._caught_errors[-1], self.block(node.body, scope)]
            case ast.Nonlocal() | ast.Global():
                return [type(node).__name__, self.label(scope.module), [self._bound(x, scope) for x in node.names]]
            case ast.AST() if isinstance(node, Comprehension):
                loop_names = names.bindings([each.target for each in node.generators], "")
                inner = scope.enter({name: Variable() for name in loop_names})
                # Python evaluates the first iterable outside the comprehension.
                return [self.node(node.generators[0].iter, scope), self._fields(node, inner)]
            case ast.AST():
                return self._fields(node, scope)
        return node

    def resolve(self, node: ast.Name | ast.Attribute, scope: Scope) -> object:
        """What a name or an attribute stands for, or else its outline."""
        if isinstance(node, ast.Name):
            variable = scope.variables.get(node.id)
            self.reads_an_error |= (variable or node.id) in self._caught_errors
            if isinstance(variable, Import):
                return names.follow(self.modules, scope.module, variable)
            meaning = variable or names.look_up(self.modules, scope.module, node.id)
            # In a class body the name may be an earlier member.
            return ["Member", node.id, self._value(meaning)] if scope.is_class else meaning
        is_chain = isinstance(node.value, ast.Name | ast.Attribute)
        owner = self.resolve(node.value, replace(scope, is_class=False)) if is_chain else self.node(node.value, scope)  # type: ignore[arg-type]
        self.attributes.add(node.attr)
        self.is_dynamic |= node.attr in DYNAMIC_ATTRIBUTES
        if isinstance(owner, Dotted):
            self.is_dynamic |= not isinstance(node.ctx, ast.Load) and owner.path in self.modules
            return names.attribute_of(self.modules, owner, node.attr)
        if isinstance(owner, Self) and node.attr not in READS_ALL_FIELDS and not node.attr.startswith("__"):
            is_known = node.attr in owner.defaults and isinstance(node.ctx, ast.Load)
            return Constant(owner.defaults[node.attr], is_parameter=True) if is_known else ["Self", node.attr]
        return ["Attribute", self._value(owner), node.attr]

    def _value(self, meaning: object) -> object:
        if isinstance(meaning, Self):
            self.passes_self_on = True
            return ["Self"]
        return self.reference(meaning) if isinstance(meaning, Global | Dotted) else meaning

    def _target(self, node: ast.expr, scope: Scope) -> object:
        return self._bound(node.id, scope) if isinstance(node, ast.Name) else self.node(node, scope)

    def _bound(self, name: str, scope: Scope) -> object:
        variable = None if scope.is_class else scope.variables.get(name)
        return variable if isinstance(variable, Variable) else name

    def _call(self, node: ast.Call, scope: Scope) -> object:
        callee = self.resolve(node.func, scope) if isinstance(node.func, ast.Name | ast.Attribute) else None
        positional = self.node(node.args, scope)
        keywords = [(each.arg, self.node(each.value, scope)) for each in node.keywords]
        self.reads_an_error |= not READS_ERRORS.isdisjoint([last_name(node), *dict(keywords)])
        is_unpacked = any(isinstance(each, ast.Starred) for each in node.args) or None in dict(keywords)
        if is_unpacked or (defaults := self.constant_defaults(callee)) is None:
            return ["Call", self._value(callee) if callee else self.node(node.func, scope), positional, keywords]
        assert isinstance(callee, Global)
        function = callee.module.definitions[callee.name][0]
        assert isinstance(function, Function)
        order = [*functions.parameters(function.args), *[""] * len(positional)]
        passed = dict(zip(order, positional, strict=False)) | dict(keywords)
        known = {
            name: default
            for name, default in defaults.items()
            if isinstance(value := passed.get(name, default), Constant) and repr(value.value) == repr(default.value)
        }
        positional = [value for name, value in zip(order, positional, strict=False) if name not in known]
        keywords = [(name, value) for name, value in keywords if name not in known]
        return [
            "Call",
            self.call_with_defaults(callee, known, [str(name) for name, _ in keywords]),
            positional,
            keywords,
        ]

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> object:
        """Only an import that shares its name with something else is left as a statement."""
        bound = [
            [self._bound(name, scope), self.reference(names.follow(self.modules, scope.module, imported))]
            for name, imported in names.imported_names(node, scope.module.file.package)
            if scope.is_class or not isinstance(scope.variables.get(name), Import)
        ]
        return bound and ["Import", bound]

    def _library_name(self, target: Dotted) -> object:
        path, parts = f"{target.path}.", target.path.split(".")
        self.is_dynamic |= path.startswith(tuple(f"{name}." for name in DYNAMIC_NAMES))
        # One of the user's modules used as a value, or a name that such a module does not visibly define.
        touches_codebase = any(f"{name}.".startswith(path) or name == ".".join(parts[:-1]) for name in self.modules)
        self.is_dynamic |= touches_codebase and not target.is_library
        while parts[1:] and path.startswith("ablate.") and parts[0].islower():
            parts.pop(0)  # ablate's own modules may move.
        return ["Library", ".".join(parts)]

    def _fields(self, node: ast.AST, scope: Scope) -> object:
        fields = {
            name: self._bound(value, scope)
            if name in ("name", "rest") and type(value) is str
            else self.node(value, scope)
            for name, value in ast.iter_fields(node)
            if value is not None and value != []  # Newer Pythons add fields that are empty in older code.
        }
        return [type(node).__name__, fields]

    def _is_new(self, key: Hashable) -> bool:
        if is_new := key not in self._numbers:
            self._numbers[key] = len(self.definitions)
            self.definitions.append(None)
        return is_new
