"""Parses a column's numbers in the formats that spreadsheets use. Every command and setting reads them this way."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from ablate.errors import InputError, Origin
from ablate.tables.table import clean

THOUSANDS_GROUPS = r"[-+]?[1-9]\d{{0,2}}(\{0}\d{{3}})+"
PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_SPACING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))|(?<!\d)\s+|\s+(?!\d)")


def parse_number(value: Any, mark: str) -> float | None:
    """`mark` is the decimal separator. A percentage becomes a fraction."""
    if isinstance(value, str):
        text, thousands = normalised(value), "," if mark == "." else "."
        integer, dot, fraction = text.removesuffix("%").partition(mark)
        if thousands in integer and re.fullmatch(THOUSANDS_GROUPS.format(thousands), integer):
            integer = integer.replace(thousands, "")
        digits = f"{integer}{'.' * bool(dot)}{fraction}" if thousands not in integer else ""
        value = float(digits) / (100 if text.endswith("%") else 1) if PLAIN_NUMBER.fullmatch(digits) else None
    is_number = not isinstance(value, bool) and hasattr(value, "__float__") and abs(value) < 1e100
    return float(value) if is_number else None


def check_decimal(mark: str | None) -> None:
    if mark not in (None, ".", ","):
        raise InputError(f"should be '.' or ',', but is {mark!r}.", Origin("--decimal"))


def decimal_mark(
    values: Iterable[Any], place: Callable[[int], Origin], column: str, remedy: str, *, whole: bool = False
) -> str:
    """The separator that the column's values show. If they leave it open, the error ends with `remedy`."""
    first_rows: dict[str, int] = {}
    for row, value in enumerate(values):
        if isinstance(value, str):
            first_rows.setdefault(value, row)
    texts = {normalised(value).removesuffix("%"): row for value, row in first_rows.items()}
    certain: dict[str, int] = {}
    ambiguous: dict[str, str] = {}
    for text, row in texts.items():
        if (marks := re.findall("[.,]", text)) and any(parse_number(text, mark) is not None for mark in ".,"):
            if not re.fullmatch(THOUSANDS_GROUPS.format(marks[-1]), text):
                certain.setdefault(marks[-1], row)
            elif whole or len(marks) > 1:
                certain.setdefault("." if marks[-1] == "," else ",", row)
            else:
                ambiguous.setdefault(marks[-1], text)
    if len(certain) > 1:
        raise InputError(
            f"{column} has a decimal comma here, and a decimal point at {place(certain['.'])}.", place(certain[","])
        )
    # A point is read as the decimal separator, unless the column has values such as 980 alongside 1.200.
    if not certain and ("," in ambiguous or (ambiguous and any(re.fullmatch(r"-?\d{3}", text) for text in texts))):
        text = ambiguous.get(",") or ambiguous["."]
        raise InputError(f"{text!r} has an ambiguous separator. {remedy}", place(texts[text]))
    return next(iter(certain), ".")


def normalised(text: str) -> str:
    return _SPACING.sub("", unicodedata.normalize("NFKC", clean(text))).replace("\u2212", "-")
