"""Resolves `${...}` with OmegaConf's parser, one key at a time.

`OmegaConf.resolve` is not used: it has no limit on size, and it runs every registered resolver, including
`oc.coerce`, which imports any module that the config names.
"""

import os
from collections.abc import Mapping
from itertools import accumulate, chain
from typing import Any

from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_parser import parse
from omegaconf.grammar_visitor import GrammarVisitor

from ablate.errors import InputError
from ablate.spec.yaml_nodes import MAX_DEPTH
from ablate.verl_import.keys import is_section, rule_for

MAX_CHARACTERS = 2_000_000
TOO_DEEP = f"${{...}} is nested too deeply (the limit is {MAX_DEPTH} levels)."


class Resolver(GrammarVisitor):
    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(self._reference, None, None)
        self._values = values
        self._resolved: dict[str, Any] = {}
        self._stack: list[str] = []
        self._characters = 0
        self.referrers: dict[str, str] = {}
        """For each key that is referred to, the first key that refers to it."""

    def value(self, key: str) -> Any:
        if key not in self._resolved:
            if key in self._stack:
                raise InputError(f"${{{key}}} refers to itself.")
            if len(self._stack) >= MAX_DEPTH:
                raise InputError(TOO_DEEP)
            self._stack.append(key)
            try:
                self._resolved[key] = self._expand(self._values[key])
            except OmegaConfBaseException as error:
                raise InputError(f"${{...}} is not closed, or is not valid: {error!s:.200}.") from None
            except RecursionError:
                raise InputError(TOO_DEEP) from None
            finally:
                self._stack.pop()
        return self._resolved[key]

    def visitInterpolationResolver(self, ctx: Any) -> Any:  # noqa: N802
        """Evaluates a fallback only if it is needed, because it may refer to a key whose default is unknown here."""
        resolver, sequence = self.visitResolverName(ctx.resolverName()), ctx.sequence()
        if resolver not in ("oc.select", "oc.env") or not sequence:
            raise InputError(f"${{{resolver}:...}} cannot be resolved. Use oc.select or oc.env, or write the value.")
        # A trailing comma is an empty fallback.
        arguments = chain(map(self.visitElement, sequence.element()), [""] if sequence.getText()[-1] == "," else [])
        name = str(next(arguments))
        if resolver == "oc.select":
            name = self._absolute(name)
            # verl also has a value for a key that has no effect here, so the fallback would be wrong for such a key.
            if name in self._values or is_section(name) or ((rule := rule_for(name)) and rule.kind == "no_effect"):
                return self._look_up(name)
            return next(arguments, None)
        if name in os.environ:
            return os.environ[name]
        for fallback in arguments:
            return None if fallback is None else str(fallback)
        raise InputError(f"the environment variable {name} is not set.")

    def _expand(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._expand, value))
        if isinstance(value, dict):
            return {name: self._expand(child) for name, child in value.items()}
        if not isinstance(value, str) or "${" not in value:
            return value
        if (
            max(accumulate((char in "{[") - (char in "}]") for char in value)) > MAX_DEPTH
        ):  # It would parse very slowly.
            raise InputError(TOO_DEEP)
        return self.visitConfigValue(parse(value))

    def _reference(self, key: Any, _memo: object) -> Any:
        return self._look_up(self._absolute(getattr(key, "raw", key)))  # OmegaConf 2.3 passes a plain string.

    def _look_up(self, name: str) -> Any:
        if name not in self._values:
            if is_section(name):
                raise InputError(f"${{{name}}} refers to a whole section. Set its keys one by one instead.")
            raise InputError(f"${{{name}}} has no known value. Check its spelling, or set it.")
        self.referrers.setdefault(name, self._stack[-1])
        value = self.value(name)
        self._characters += len(str(value)) if self._characters <= MAX_CHARACTERS else 0
        if self._characters > MAX_CHARACTERS:
            raise InputError(f"${{...}} expands to more than {MAX_CHARACTERS:,} characters.")
        return value

    def _absolute(self, name: str) -> str:
        """One leading dot means the current key's section, and each further dot goes one level up."""
        dots = len(name) - len(name.lstrip("."))
        return ".".join([*self._stack[-1].split(".")[:-dots], name[dots:]]) if dots else name
