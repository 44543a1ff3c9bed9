"""Resolves OmegaConf's `${...}` key by key, with bounds on depth and size."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ablate.errors import InputError
from ablate.spec.yaml_nodes import DEEPEST
from ablate.verl_import.keys import is_section, rule_for
from ablate.verl_import.override_values import marks, parse_value, split

MOST_CHARACTERS = 2_000_000
OPENING = re.compile(r"(?<!\\)(\\*)\$\{")


class Resolver:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._resolved: dict[str, Any] = {}
        self._open: list[str] = []
        self._characters = 0
        self.users: dict[str, str] = {}
        """For each key that is referred to, a key that refers to it."""

    def value(self, key: str) -> Any:
        if key not in self._resolved:
            if key in self._open:
                raise InputError(f"${{{key}}} refers to itself.")
            self._resolved[key] = self._expanded(self._values[key], key)
        return self._resolved[key]

    def _expanded(self, value: Any, key: str) -> Any:
        if len(self._open) > DEEPEST:
            raise InputError(f"${{...}} is nested too deeply (the limit is {DEEPEST} levels).")
        self._open.append(key)
        try:
            if isinstance(value, list):
                return self._bounded(self._expanded(each, key) for each in value)
            if isinstance(value, dict):
                return dict(zip(value, self._expanded(list(value.values()), key), strict=True))
            return self._text(value, key) if isinstance(value, str) else value
        finally:
            self._open.pop()

    def _text(self, text: str, key: str) -> Any:
        joined, end = "", 0
        while opening := OPENING.search(text, end):
            joined += text[end : opening.start()] + "\\" * (len(opening[1]) // 2)
            if len(opening[1]) % 2:
                joined, end = joined + "${", opening.end()
                continue
            end = next(place for place, _, depth in marks(text, opening.end() - 1) if not depth) + 1
            found = self._reference(text[opening.end() : end - 1].strip(), key)
            if opening.end() == 2 and end == len(text):
                return found  # Alone, it keeps its type.
            (joined,) = self._bounded([joined + str(found)])
        return joined + text[end:]

    def _reference(self, body: str, key: str) -> Any:
        if not (call := re.fullmatch(r"([\w.-]+)\s*:(.*)", body, re.DOTALL)):
            return self._look_up(_absolute(str(self._expanded(body, key)), key), key)
        if call[1] not in ("oc.select", "oc.env"):
            raise InputError(f"${{{call[1]}:...}} cannot be resolved. Only oc.select and oc.env can. Write the value.")
        first, *fallback = map(parse_value, split(call[2]))
        name = str(self._expanded(first, key))
        if call[1] == "oc.select":
            name = _absolute(name, key)
            # verl has a value for a key with no effect, which the fallback must not stand in for.
            if name in self._values or is_section(name) or ((rule := rule_for(name)) and rule.kind == "no_effect"):
                return self._look_up(name, key)
            return self._expanded(fallback[0], key) if fallback else None
        if name in os.environ:
            return os.environ[name]
        if not fallback:
            raise InputError(f"the environment variable {name} is not set.")
        return None if fallback[0] is None else str(self._expanded(fallback[0], key))

    def _look_up(self, name: str, key: str) -> Any:
        if name in self._values:
            self.users.setdefault(name, key)
            return self.value(name)
        if is_section(name):
            raise InputError(f"${{{name}}} is a whole section. Write its keys out.")
        raise InputError(f"${{{name}}} has no value that is known here. Check its spelling, or set it.")

    def _bounded(self, values: Iterable[Any]) -> list[Any]:
        kept = []
        for each in values:
            self._characters += len(str(each)) + 1
            if self._characters > MOST_CHARACTERS:
                raise InputError(f"resolving ${{...}} takes more than {MOST_CHARACTERS:,} characters.")
            kept.append(each)
        return kept


def _absolute(name: str, key: str) -> str:
    """One leading dot is the section of `key`, and each further one goes a level up."""
    dots = len(name) - len(name.lstrip("."))
    return ".".join([*key.split(".")[:-dots], name[dots:]]) if dots else name
