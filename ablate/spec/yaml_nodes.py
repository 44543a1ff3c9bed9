"""YAML 1.2 values that remember where they were written.

PyYAML only parses here. Its own typing is YAML 1.1's, under which `1e-6` is text, `no` is false and a repeated key
silently wins.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ablate.errors import InputError, Origin, unknown
from ablate.text_files import read_text
from ablate.values import FieldError, V, build

MOST_BYTES = 2**20
MOST_NODES = 100_000
DEEPEST = 50
TOO_DEEP = f"this is nested too deeply (the limit is {DEEPEST} levels), or an alias holds itself."
WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Node:
    value: "dict[str, Node] | list[Node] | str | int | float | bool | None"
    origin: Origin
    written: str = ""
    """A scalar's text, before it was given a type."""

    def error(self, message: str) -> InputError:
        return InputError(message, self.origin)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value

    def text(self) -> str:
        """A name exactly as it was written: `1.10` stays `1.10`."""
        if isinstance(self.value, dict | list) or not self.written:
            raise self.error(f"should be text, but is {self.plain()!r:.80}.")
        return self.written

    def mapping(self, keys: Iterable[str] | None = None) -> "dict[str, Node]":
        """The entries, which must be among `keys` if those are given. Nothing at all is an empty mapping."""
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.error(f"should be a mapping of `key: value`, but is {self.plain()!r:.80}.")
        for key, node in self.value.items():
            if keys is not None and key not in keys:
                raise node.error(unknown("key", key, keys))
        return self.value

    def build(self, kind: type[V]) -> V:
        """This mapping as a `kind`. A fault is placed at its key's line."""
        entries = self.mapping(kind.model_fields)
        try:
            return build(kind, self.plain() or {})
        except InputError as error:
            if isinstance(error, FieldError) and error.field in entries:
                raise entries[error.field].error(error.reason) from None
            raise error.at(self.origin) from None

    def items(self) -> "list[Node]":
        """A list's items. A single value is a list of one."""
        return self.value if isinstance(self.value, list) else [] if self.value is None else [self]


def load_file(path: Path) -> Node:
    if os.path.isfile(path) and path.stat().st_size > MOST_BYTES:
        raise InputError(
            "this is larger than 1 MiB, the limit for a sweep or a profile. Is it data?", Origin(str(path))
        )
    return _Reader(str(path), has_lines=True).read(read_text(path), "")


def load_argument(key: str, text: str) -> Node:
    """The value of `key=value` on the command line. Only a list, a mapping or a quotation is parsed as YAML."""
    if text.startswith(("[", "{", '"', "'")):
        return _Reader("command line", has_lines=False).read(text, key)
    return Node(_typed(text), Origin("command line", key=key), text)


def _typed(text: str) -> str | int | float | bool | None:
    if text.lower() in WORDS:
        return WORDS[text.lower()]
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
            raise InputError(message, self._origin(error.problem_mark, key)) from None
        except yaml.YAMLError as error:
            raise InputError(f"this is not valid YAML: {str(error).splitlines()[0]}.", Origin(self._source)) from None
        except RecursionError:
            raise InputError(TOO_DEEP, Origin(self._source)) from None

    def _origin(self, mark: Any, key: str) -> Origin:
        return Origin(self._source, mark.line + 1 if mark and self._has_lines else None, key)

    def _convert(self, node: yaml.Node, origin: Origin, depth: int = 0) -> Node:
        self._count += 1
        if depth > DEEPEST:
            raise InputError(TOO_DEEP, Origin(origin.source, origin.line))
        if self._count > MOST_NODES:
            raise InputError(f"this holds more than {MOST_NODES:,} values once its aliases are expanded.", origin)
        if isinstance(node, yaml.ScalarNode):
            return Node(node.value if node.style else _typed(node.value), origin, node.value)
        if isinstance(node, yaml.SequenceNode):
            items = [self._convert(item, self._origin(item.start_mark, origin.key), depth + 1) for item in node.value]
            return Node(items, origin)
        entries: dict[str, Node] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InputError("a key must be text. Quote text that starts with {.", origin)
            place = self._origin(key.start_mark, f"{origin.key}.{key.value}" if origin.key else key.value)
            if key.value in entries:
                first = entries[key.value].origin.line
                raise InputError(f"this key is repeated{f' from line {first}' if first else ''}. Keep one.", place)
            entries[key.value] = self._convert(value, place, depth + 1)
        for merged in entries.pop("<<", Node(None, origin)).items():
            entries |= {key: value for key, value in merged.mapping().items() if key not in entries}
        return Node(entries, origin)
