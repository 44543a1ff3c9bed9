"""A hash of what a trick or a reward computes. docs/records.md lists the edits that it ignores."""

import json
from collections.abc import Callable, Mapping
from functools import cache

from ablate.digests import file_digest, short_hash
from ablate.run_ids import functions, names
from ablate.run_ids.codebase import Codebase
from ablate.run_ids.folding import Constant, Variable
from ablate.run_ids.names import Global
from ablate.run_ids.outline import Outliner, Scope
from ablate.run_ids.trick_outline import outline_trick
from ablate.run_ids.wording import Function

VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
ROUNDING_EDITS: dict[str, str] = {}
"""For an edit to a shipped trick that changes only rounding: its new fingerprint, and the one that it keeps."""


def of_trick(codebase: Codebase, trick_name: str, defaults: Mapping[str, object]) -> str:
    """The parameters in `defaults` count as those values written into the code. The caller hashes the others."""
    items = tuple(sorted(defaults.items()))
    return _of_trick(codebase, trick_name, items, repr(items))  # The cache would take 1, 1.0 and True for the same.


@cache
def _of_trick(codebase: Codebase, trick_name: str, defaults: tuple[tuple[str, object], ...], as_text: str) -> str:
    return _fingerprint(codebase, lambda outliner: outline_trick(outliner, trick_name, dict(defaults)), as_text)


@cache
def of_reward(codebase: Codebase, function_name: str, arguments: tuple[str, ...]) -> str:
    """`arguments` names those that the sweep passes to the function."""

    def outline(outliner: Outliner) -> object:
        target = names.look_up(outliner.modules, outliner.modules[codebase[0].module], function_name)
        defaults = outliner.constant_defaults(target)
        if isinstance(target, Global) and defaults is not None:
            function, _ = target.module.definitions[target.name]
            assert isinstance(function, Function)
            parameters = list(functions.parameters(function.args))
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


def _fingerprint(codebase: Codebase, outline_roots: Callable[[Outliner], object], defaults: str = "") -> str:
    numbers: dict[Variable, int] = {}

    def as_json(piece: Constant | Variable) -> object:
        return [repr(piece.value)] if isinstance(piece, Constant) else numbers.setdefault(piece, len(numbers))

    try:
        outline, reads_an_error = _outline(codebase, outline_roots, keep_errors=False)
        if reads_an_error:
            outline, _ = _outline(codebase, outline_roots, keep_errors=True)
        fingerprint = short_hash(json.dumps(outline, default=as_json, sort_keys=True))
    except RecursionError:  # The code is nested too deeply to follow, so all of it counts.
        return short_hash([defaults, *(file.text for file in codebase)])
    return ROUNDING_EDITS.get(fingerprint, fingerprint)


def _outline(
    codebase: Codebase, outline_roots: Callable[[Outliner], object], *, keep_errors: bool
) -> tuple[object, bool]:
    outliner = Outliner(names.modules_of(codebase, keep_errors=keep_errors))
    modules = list(outliner.modules.values())
    outliner.is_dynamic = any(module.registers_subclasses for module in modules)
    effects = [[outliner.label(x), outliner.block(x.effects, Scope(x))] for x in modules if x.effects]
    parts = [effects, outline_roots(outliner)]
    if outliner.is_dynamic:  # Anything in the user's files could be reached, so all of it counts.
        for module in (each for each in modules if each is modules[0] or not each.file.is_shipped):
            reached = [outliner.reference(Global(module, name)) for name in module.definitions]
            parts.append([file_digest(module.file.text), reached])
    return [parts, outliner.definitions], outliner.reads_an_error
