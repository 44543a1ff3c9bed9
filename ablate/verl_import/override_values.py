"""The value of a Hydra override. It is not YAML: `{a:1}` is a mapping, and `[${a},b]` is a list."""

import re
from collections.abc import Iterator
from typing import Any

from ablate.errors import InputError
from ablate.spec.yaml_nodes import DEEPEST

WORDS = {"null": None, "true": True, "false": False}
DIGITS = r"[0-9](?:_?[0-9]){0,100}"
INTEGER = re.compile(r"[-+]?(0|[1-9](?:_?[0-9]){0,100})")
FLOAT = re.compile(
    rf"[-+]?(({DIGITS}\.({DIGITS})?|\.{DIGITS})(e[-+]?{DIGITS})?|{DIGITS}e[-+]?{DIGITS}|inf|nan)", re.IGNORECASE
)


def parse_value(text: str, depth: int = 0) -> Any:
    if depth > DEEPEST:
        raise InputError("this is nested too deeply.")
    if len(split(text := text.strip())) > 1:
        raise InputError("commas make a Hydra multi-run. Import one value and list the rest under `across`.")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].replace("\\" + text[0], text[0])
    if text[:1] + text[-1:] in ("[]", "{}"):
        items = split(text[1:-1]) if text[1:-1].strip() else []
        if text[0] == "[":
            return [parse_value(item, depth + 1) for item in items]
        if not all(":" in item for item in items):
            raise InputError("a mapping is written {key:value,key:value}.")
        return {key.strip(" '\""): parse_value(rest, depth + 1) for key, _, rest in (i.partition(":") for i in items)}
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    if INTEGER.fullmatch(text):
        return int(text)
    return float(text) if FLOAT.fullmatch(text) else re.sub(r"\\([ ,:=()\[\]{}])", r"\1", text)


def split(text: str) -> list[str]:
    """At the commas that are outside all brackets and quotes."""
    commas = [place for place, char, depth in marks(text) if char == "," and not depth]
    return [text[start + 1 : end] for start, end in zip([-1, *commas], [*commas, len(text)], strict=True)]


def marks(text: str, start: int = 0) -> Iterator[tuple[int, str, int]]:
    """Each character that is neither quoted nor escaped: its place, itself, and how many brackets are open after it."""
    depth, quote, is_escaped = 0, "", False
    for place in range(start, len(text)):
        char = text[place]
        if is_escaped or char == "\\":
            is_escaped = not is_escaped
        elif quote or char in "'\"":
            quote = "" if char == quote else quote or char
        else:
            depth += (char in "[{") - (char in "]}")
            yield place, char, depth
    if depth or quote:
        raise InputError("a bracket or a quote is not closed.")
