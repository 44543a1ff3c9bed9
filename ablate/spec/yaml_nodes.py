"""YAML 1.2 values that record the file and line that they came from.

PyYAML is used only for parsing. It assigns types by YAML 1.1 rules, under which `1e-6` is text, `no` is false and a
repeated key silently overrides the earlier one.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ablate.errors import InputError, Origin, unknown
from ablate.text_files import has_lost_backslash, read_text
from ablate.values import FieldError, V, build

MAX_BYTES = 2**20
MAX_NODES = 100_000
MAX_DEPTH = 50
TOO_DEEP = f"this is nested too deeply (the limit is {MAX_DEPTH} levels), or an alias refers to itself."
USE_SINGLE_QUOTES = "In double quotes a backslash starts an escape, so use single quotes, or double the backslash."
KEYWORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Node:
    value: "dict[str, Node] | list[Node] | str | int | float | bool | None"
    origin: Origin
    written: str = ""
    """A scalar's original text, before type conversion."""

    def error(self, message: str) -> InputError:
        return InputError(message, self.origin)

    def to_python(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.to_python() for key, node in self.value.items()}
        return [node.to_python() for node in self.value] if isinstance(self.value, list) else self.value

    def text(self) -> str:
        """Return the scalar exactly as it was written, so that `1.10` stays `1.10`."""
        if isinstance(self.value, dict | list) or not self.written:
            raise self.error(f"should be text, but is {self.to_python()!r:.80}.")
        return self.written

    def mapping(self, keys: Iterable[str] | None = None) -> "dict[str, Node]":
        """Return the entries, checking that each is in `keys` if that is given. Null counts as an empty mapping."""
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.error(f"should be a mapping of `key: value`, but is {self.to_python()!r:.80}.")
        for key, node in self.value.items():
            if keys is not None and key not in keys:
                raise node.error(unknown("key", key, keys))
        return self.value

    def build(self, kind: type[V]) -> V:
        """Validate this mapping as a `kind`. An error points to the line of the invalid key."""
        entries = self.mapping(kind.model_fields)
        try:
            return build(kind, self.to_python() or {})
        except InputError as error:
            if isinstance(error, FieldError) and error.field in entries:
                raise entries[error.field].error(error.reason) from None
            raise error.at(self.origin) from None

    def items(self) -> "list[Node]":
        """Return a list's items. A single value counts as a list of one, and null as an empty list."""
        return self.value if isinstance(self.value, list) else [] if self.value is None else [self]


def load_file(path: Path) -> Node:
    if os.path.isfile(path) and path.stat().st_size > MAX_BYTES:
        raise InputError(
            "this is larger than 1 MiB, the limit for a sweep or a profile. Is it a data file?", Origin(str(path))
        )
    return _Reader(str(path), has_lines=True).read(read_text(path), "")


def load_argument(key: str, text: str) -> Node:
    """Parse the value of a command-line `key=value`. Only lists, mappings and quoted strings are parsed as YAML."""
    if text.startswith(("[", "{", '"', "'")):
        return _Reader("command line", has_lines=False).read(text, key)
    return Node(_parse_scalar(text), Origin("command line", key=key), text)


def _parse_scalar(text: str) -> str | int | float | bool | None:
    if text.lower() in KEYWORDS:
        return KEYWORDS[text.lower()]
    return int(text) if INTEGER.fullmatch(text) else float(text) if FLOAT.fullmatch(text) else text


class _Reader:
    def __init__(self, source: str, *, has_lines: bool) -> None:
        self._source = source
        self._has_lines = has_lines
        self._count = 0

    def read(self, text: str, key: str) -> Node:
        try:
            root = yaml.compose(text, yaml.BaseLoader)
            return self._convert(root, self._origin(root.start_mark, key)) if root else Node(None, Origin(self._source))
        except yaml.MarkedYAMLError as error:
            start = error.context_mark and self._has_lines and f" that starts on line {error.context_mark.line + 1}"
            context = f" ({error.context}{start or ''})" if error.context else ""
            message = f"this is not valid YAML: {error.problem}{context}."
            message += f" {USE_SINGLE_QUOTES}" if "escape" in str(error.problem) else ""
            message += " Put text that contains { in quotes." * ("but got '{'" in str(error.problem))
            raise InputError(message, self._origin(error.problem_mark, key)) from None
        except yaml.YAMLError as error:
            raise InputError(f"this is not valid YAML: {str(error).splitlines()[0]}.", Origin(self._source)) from None
        except RecursionError:
            raise InputError(TOO_DEEP, Origin(self._source)) from None

    def _origin(self, mark: Any, key: str) -> Origin:
        return Origin(self._source, mark.line + 1 if mark and self._has_lines else None, key)

    def _convert(self, node: yaml.Node, origin: Origin, depth: int = 0) -> Node:
        self._count += 1
        if depth > MAX_DEPTH:
            raise InputError(TOO_DEEP, Origin(origin.source, origin.line))
        if self._count > MAX_NODES:
            raise InputError(f"this contains more than {MAX_NODES:,} values once its aliases are expanded.", origin)
        if isinstance(node, yaml.ScalarNode):
            if node.style == '"' and has_lost_backslash(node.value):
                raise InputError(f"{node.value!r:.60} has a control character. {USE_SINGLE_QUOTES}", origin)
            return Node(node.value if node.style else _parse_scalar(node.value), origin, node.value)
        if isinstance(node, yaml.SequenceNode):
            items = [self._convert(item, self._origin(item.start_mark, origin.key), depth + 1) for item in node.value]
            return Node(items, origin)
        entries: dict[str, Node] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InputError("a key must be text. Quote text that starts with {.", origin)
            key_origin = self._origin(key.start_mark, f"{origin.key}.{key.value}" if origin.key else key.value)
            if key.value in entries:
                first_line = entries[key.value].origin.line
                raise InputError(
                    f"this key is repeated{f' from line {first_line}' if first_line else ''}. Keep one.", key_origin
                )
            entries[key.value] = self._convert(value, key_origin, depth + 1)
        for merged in entries.pop("<<", Node(None, origin)).items():
            entries |= {key: value for key, value in merged.mapping().items() if key not in entries}
        return Node(entries, origin)
