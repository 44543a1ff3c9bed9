"""Reads a sweep that was given as a Python dict, and writes the command that runs it again."""

import json
import math
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ablate.errors import InputError, Origin
from ablate.spec.yaml_nodes import MAX_DEPTH, MAX_NODES, Node
from ablate.text_files import has_lost_backslash

SET_ADVICE = " A set has no order, so use a list."
CODE_ADVICE = " Runs are separate processes, so save the code in a file, and give that file's path."


def load_python(value: object, origin: Origin) -> Node:
    """Return the node that a YAML file with the same values would give. Strings stay text, as if they were quoted."""
    return _Converter().convert(value, origin, depth=0)


def python_command(sweep: Node, overrides: Sequence[str], **keywords: Any) -> str:
    """A shell command that holds the whole sweep, since no file does. Keywords that are None are left out."""
    arguments = [_literal(sweep.to_python()), *([_literal(list(overrides))] if overrides else [])]
    arguments += [f"{name}={_literal(value)}" for name, value in keywords.items() if value is not None]
    return shlex.join(["python", "-c", f"import ablate; print(ablate.run({', '.join(arguments)}))"])


def _literal(value: Any) -> str:
    """Like `repr`, but with double quotes, which need no escaping within the shell's single quotes."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


class _Converter:
    def __init__(self) -> None:
        self._count = 0

    def convert(self, value: object, origin: Origin, depth: int) -> Node:
        self._count += 1
        if depth > MAX_DEPTH:
            message = f"this is nested too deeply (the limit is {MAX_DEPTH} levels), or it contains itself."
            raise InputError(message, Origin(origin.source))
        if self._count > MAX_NODES:
            raise InputError(f"this contains more than {MAX_NODES:,} values.", origin)
        if isinstance(value, Mapping):
            return Node(self._entries(value.items(), origin, depth), origin)
        if isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim):
            return Node([self.convert(item, origin, depth + 1) for item in value], origin)
        return _scalar(value, origin)

    def _entries(self, items: Iterable[tuple[object, object]], origin: Origin, depth: int) -> dict[str, Node]:
        entries = {}
        for key, value in items:
            name = _scalar(key, origin, "a key").written
            key_origin = Origin(origin.source, key=f"{origin.key}.{name}" if origin.key else name)
            if name in entries:
                raise InputError("this key is repeated. Keep one.", key_origin)
            entries[name] = self.convert(value, key_origin, depth + 1)
        return entries


def _scalar(value: object, origin: Origin, role: str = "a value") -> Node:
    if isinstance(value, np.ndarray | np.generic) and not value.ndim:
        # Widening float32(1e-4) would give 9.999999747e-05, and so another run id than the number that was meant.
        value = float(str(value)) if value.dtype.kind == "f" else value.item()
    elif isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if isinstance(value, str):
        text = str.__str__(value)  # The plain text of a subclass, such as an enum's.
        if has_lost_backslash(text):
            raise InputError(f"{text!r:.60} has a control character. Use a raw string, as in r'\\boxed'.", origin)
        return Node(text, origin, text)
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"should be a finite number, but is {value}.", origin)
    if isinstance(value, int | float | None):
        written = json.dumps(value)
        return Node(json.loads(written), origin, written)
    advice = SET_ADVICE if isinstance(value, set | frozenset) else CODE_ADVICE * callable(value)
    raise InputError(f"a sweep cannot have {role} of type {type(value).__name__}.{advice}", origin)
