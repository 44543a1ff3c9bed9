"""A hash of what a trick or a reward computes. docs/records.md lists the edits that it ignores."""

import ast
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from ablate.recipe.slots import SLOTS
from ablate.run_ids import names
from ablate.run_ids.codebase import Codebase, file_digest, short_hash
from ablate.run_ids.folding import Constant, Variable
from ablate.run_ids.names import Global, Module
from ablate.run_ids.outline import Outliner, Scope
from ablate.run_ids.wording import Function, last_name

ADVISORY = {
    *("caution", "clash", "idle", "misfit", "redundant", "__repr__", "__str__"),
    *("cancels_factor", "cancels_shift", "centres_groups", "compares_within_groups"),
}
"""The members of a trick that only the planner reads."""
CLASS_VARIABLES = {name for slot in SLOTS for name in slot.kind.__class_vars__}
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
ROUNDING_EDITS: dict[str, str] = {}
"""For an edit to a shipped trick that changes only rounding: its new fingerprint, and the one that it keeps."""


def of_trick(codebase: Codebase, trick_name: str, defaults: Mapping[str, object]) -> str:
    """The parameters in `defaults` count as those values written into the code. The caller hashes the others."""
    items = tuple(sorted(defaults.items()))
    return _of_trick(codebase, trick_name, items, repr(items))  # The cache would take 1, 1.0 and True for the same.


@cache
def _of_trick(codebase: Codebase, trick_name: str, defaults: tuple[tuple[str, object], ...], _as_text: str) -> str:
    return _fingerprint(codebase, lambda outliner: _trick(outliner, trick_name, dict(defaults)))


@cache
def of_reward(codebase: Codebase, function_name: str, arguments: tuple[str, ...]) -> str:
    """`arguments` names those that the sweep passes to the function."""

    def outline(outliner: Outliner) -> object:
        target = names.look_up(outliner.modules, outliner.modules[codebase[0].module], function_name)
        defaults = outliner.constant_defaults(target)
        if isinstance(target, Global) and defaults is not None:
            parameters = [x.arg for x in ast.walk(target.module.definitions[target.name][0]) if type(x) is ast.arg]
            # In TRL's form, a column of the data could fill any parameter.
            if "solution_str" in parameters:
                known = {name: x for name, x in defaults.items() if name not in (*VERL_ARGUMENTS, *arguments)}
                return outliner.call_with_defaults(target, known, parameters)
        outliner.is_dynamic |= function_name not in outliner.modules[codebase[0].module].bindings
        return outliner.reference(target)

    return _fingerprint(codebase, outline)


@cache
def of_grader(codebase: Codebase, entry_points: tuple[tuple[str, str], ...]) -> str:
    """Each entry point is a module and the name of a function in it."""

    def outline(outliner: Outliner) -> object:
        modules = outliner.modules
        return [outliner.reference(Global(modules[module], name)) for module, name in entry_points]

    return _fingerprint(codebase, outline)


def parameters_of(codebase: Codebase, trick_name: str) -> list[str]:
    outliner = Outliner(names.modules_of(codebase, keep_errors=False))
    classes = _lineage(outliner, _find_class(outliner.modules, trick_name))
    return sorted({last_name(x.target) for _, node in classes for x in node.body if _is_parameter(x)})  # type: ignore[attr-defined]


def _fingerprint(codebase: Codebase, outline_roots: Callable[[Outliner], object]) -> str:
    for keep_errors in (False, True):
        outliner = Outliner(names.modules_of(codebase, keep_errors=keep_errors))
        modules = list(outliner.modules.values())
        effects = [outliner.block(module.effects, Scope(module)) for module in modules if module.effects]
        parts = [effects, outline_roots(outliner)]
        if outliner.is_dynamic:  # Anything in the user's files could be reached, so all of it counts.
            for module in (each for each in modules if each is modules[0] or not each.file.is_shipped):
                reached = [outliner.reference(Global(module, name)) for name in module.definitions]
                parts.append([file_digest(module.file.text), reached])
        if not outliner.reads_an_error:
            break
    numbers: dict[Variable, int] = {}

    def as_json(piece: Constant | Variable) -> object:
        return [repr(piece.value)] if isinstance(piece, Constant) else numbers.setdefault(piece, len(numbers))

    fingerprint = short_hash(json.dumps([parts, outliner.definitions], default=as_json, sort_keys=True))
    return ROUNDING_EDITS.get(fingerprint, fingerprint)


def _trick(outliner: Outliner, trick_name: str, defaults: dict[str, object]) -> object:
    classes = list(_lineage(outliner, _find_class(outliner.modules, trick_name)))
    outliner.is_dynamic |= not classes
    headers = []
    members: dict[tuple[str, int], tuple[ast.stmt, Scope]] = {}
    for number, (module, node) in enumerate(classes):
        scope = Scope(module)
        bases = [
            _position(outliner, base, scope, classes)
            if _class_of(outliner, base, scope)
            else outliner.node(base, scope)
            for base in node.bases
        ]
        effects_before = module.definitions.get(node.name, (None, None))[1]
        headers.append([bases, outliner.node([node.keywords, node.decorator_list], scope), effects_before])
        outliner.is_dynamic |= not _is_simple(node)
        members |= {(name, number): (member, scope) for member in node.body for name in names.bindings([member], "")}
    outlines: dict[tuple[str, int], object] = {}
    while waiting := [
        key for key in sorted(members) if key not in outlines and _counts(key[0], members[key][0], defaults, outliner)
    ]:
        for key in waiting:
            outlines[key] = _member(outliner, *members[key], defaults)
    # Code that gets hold of the whole trick can read any parameter.
    hidden_values = repr(defaults) if defaults and (outliner.passes_self_on or outliner.is_dynamic) else None
    return [headers, [[*key, outlines[key]] for key in sorted(outlines)], hidden_values]


def _counts(name: str, member: ast.stmt, defaults: Mapping[str, object], outliner: Outliner) -> bool:
    if _is_parameter(member):
        return name not in defaults
    if name in outliner.attributes:
        return True
    if name in ADVISORY or _only_validates(member):
        return False
    is_private = name.startswith("_") and not name.endswith("__")
    has_hook = any(
        last_name(each) not in ("property", "staticmethod") for each in getattr(member, "decorator_list", ())
    )
    return not is_private or has_hook or outliner.passes_self_on


def _member(outliner: Outliner, member: ast.stmt, scope: Scope, defaults: Mapping[str, object]) -> object:
    if isinstance(member, Function):
        return outliner.method(member, scope, defaults)
    value = getattr(member, "value", member)
    if _is_parameter(member) and isinstance(value, ast.Call) and last_name(value) == "Field":
        value = [*value.args, *(each.value for each in value.keywords if str(each.arg).startswith("default"))]
        value = value[0] if value else None
    return outliner.node(value, scope)


def _is_parameter(member: ast.stmt) -> bool:
    if not isinstance(member, ast.AnnAssign):
        return False
    name = last_name(member.target)
    is_class_variable = "ClassVar" in ast.unparse(member.annotation) or name in CLASS_VARIABLES
    return not is_class_variable and not name.startswith("_")


def _only_validates(member: ast.stmt) -> bool:
    """What a validator does to the parameters shows in their values, so only another side effect could matter."""
    is_validator = any(last_name(each).endswith("_validator") for each in getattr(member, "decorator_list", ()))
    return is_validator and not any(
        isinstance(node, ast.Expr | ast.Global)
        or (isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load))
        for node in ast.walk(member)
    )


def _is_simple(node: ast.ClassDef) -> bool:
    """Whether the class is a list of members that do not depend on each other's order."""
    members = names.bindings(node.body, "")
    reads = {
        x.id for each in node.body for x in names.same_scope(each) if type(x) is ast.Name and type(x.ctx) is ast.Load
    }
    is_flat = all(
        isinstance(each, Function | ast.ClassDef)
        or (isinstance(each, ast.AnnAssign) and isinstance(each.target, ast.Name))
        or (isinstance(each, ast.Assign) and all(isinstance(target, ast.Name) for target in each.targets))
        for each in node.body
    )
    return is_flat and not reads & members.keys() and all(len(binders) == 1 for binders in members.values())


Class = tuple[Module, ast.ClassDef]


def _find_class(modules: Mapping[str, Module], trick_name: str) -> Class | None:
    """None unless exactly one top-level class says `name = "<trick_name>"`."""
    matches = [
        (module, node)
        for module in modules.values()
        for node in (*module.effects, *(statement for statement, _ in module.definitions.values()))
        if isinstance(node, ast.ClassDef)
        for member in node.body
        if isinstance(member, ast.Assign | ast.AnnAssign)
        and "name" in names.bindings([member], "")
        and getattr(member.value, "value", None) == trick_name
    ]
    return matches[0] if len(matches) == 1 else None


def _lineage(outliner: Outliner, start: Class | None) -> Iterator[Class]:
    """The class, and those of its ancestors that are in the codebase."""
    if start:
        yield start
        for base in start[1].bases:
            yield from _lineage(outliner, _class_of(outliner, base, Scope(start[0])))


def _class_of(outliner: Outliner, base: ast.expr, scope: Scope) -> Class | None:
    target = outliner.resolve(base, scope) if isinstance(base, ast.Name | ast.Attribute) else None
    if not isinstance(target, Global):
        return None
    node, _ = target.module.definitions.get(target.name, (None, 0))
    if not isinstance(node, ast.ClassDef):
        outliner.passes_self_on = True  # Its methods are outlined without knowing that `self` is the trick.
        return None
    return target.module, node


def _position(outliner: Outliner, base: ast.expr, scope: Scope, classes: Sequence[Class | None]) -> int:
    return classes.index(_class_of(outliner, base, scope))
