"""Parses the value of a Hydra override. The syntax is not YAML: `{a:1}` is a mapping, and `[${a},b]` is a list."""

import re
from collections.abc import Iterator
from typing import Any

from ablate.errors import InputError
from ablate.spec.yaml_nodes import MAX_DEPTH

KEYWORDS = {"null": None, "true": True, "false": False}
DIGITS = r"[0-9](?:_?[0-9]){0,100}"
INTEGER = re.compile(r"[-+]?(0|[1-9](?:_?[0-9]){0,100})")
FLOAT = re.compile(
    rf"[-+]?(({DIGITS}\.({DIGITS})?|\.{DIGITS})(e[-+]?{DIGITS})?|{DIGITS}e[-+]?{DIGITS}|inf|nan)", re.IGNORECASE
)


def parse_value(text: str, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise InputError("this value is nested too deeply.")
    if len(_split_items(text := text.strip())) > 1:
        raise InputError(
            "comma-separated values are a Hydra multi-run. Import one value, and list the rest under `across`."
        )
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].replace("\\" + text[0], text[0])
    if text[:1] + text[-1:] in ("[]", "{}"):
        items = _split_items(text[1:-1]) if text[1:-1].strip() else []
        if text[0] == "[":
            return [parse_value(item, depth + 1) for item in items]
        if not all(":" in item for item in items):
            raise InputError("a mapping must be written as {key:value,key:value}.")
        return {key.strip(" '\""): parse_value(rest, depth + 1) for key, _, rest in (i.partition(":") for i in items)}
    if text.lower() in KEYWORDS:
        return KEYWORDS[text.lower()]
    if INTEGER.fullmatch(text):
        return int(text)
    return float(text) if FLOAT.fullmatch(text) else re.sub(r"\\([ ,:=()\[\]{}])", r"\1", text)


def _split_items(text: str) -> list[str]:
    """Splits the text at commas that are outside all brackets and quotes."""
    commas = [index for index, char, depth in _unquoted_characters(text) if char == "," and not depth]
    return [text[start + 1 : end] for start, end in zip([-1, *commas], [*commas, len(text)], strict=True)]


def _unquoted_characters(text: str) -> Iterator[tuple[int, str, int]]:
    """Yields (index, character, bracket depth after it) for each character that is not quoted or escaped."""
    depth, quote, is_escaped = 0, "", False
    for index, char in enumerate(text):
        if is_escaped or char == "\\":
            is_escaped = not is_escaped
        elif quote or char in "'\"":
            quote = "" if char == quote else quote or char
        else:
            depth += (char in "[{") - (char in "]}")
            yield index, char, depth
    if depth or quote:
        raise InputError("a bracket or a quote is not closed.")
