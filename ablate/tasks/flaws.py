"""Flaws that a row can have. They are found for every row, and matter only in the rows that a run uses."""

import re
from collections.abc import Iterator
from enum import IntFlag
from typing import Any

from ablate.errors import InputError, Origin
from ablate.tables.table import SUMMARY_LABEL, clean
from ablate.tasks.problems import Problems
from ablate.text_files import has_lost_backslash

# Also in a list or a struct that was saved as text, such as [''] or {'bytes': None, 'path': None}.
EMPTY_VALUE = re.compile(
    r"(?:['\"]\w+['\"]:|none|null|nan|#?n/a|na|\\n|false|b(?=['\"])|[][{}()<>'\",\s-])*+", re.IGNORECASE
)


class Flaw(IntFlag):
    MEDIA = 1
    LOST_BACKSLASH = 2
    SUMMARY = 4


WARNINGS = {
    Flaw.LOST_BACKSLASH: "a control character where a backslash was probably meant. In JSON, write \\\\frac for \\frac",
    Flaw.SUMMARY: "a label such as Total or Mean in place of a question. If that is a summary row, remove it",
}


def flaws_of(question: str, prompt: Any, truth: Any, media: tuple[Any, ...]) -> int:
    """`prompt` and `truth` are the raw values, because trimming may remove a control character."""
    flaws = Flaw.MEDIA.value if media and not all(map(_is_empty, media)) else 0
    if has_lost_backslash(prompt if type(prompt) is str else question) or (
        type(truth) is str and has_lost_backslash(truth)
    ):
        flaws |= Flaw.LOST_BACKSLASH.value
    return flaws | (Flaw.SUMMARY.value if len(question) < 40 and SUMMARY_LABEL.fullmatch(question) else 0)


def check(problems: Problems) -> Iterator[str]:
    """Raise an error if a prompt has media, and yield a warning for each other kind of flaw."""
    for flaw in Flaw:
        if flawed := problems.take(problems.facts["flaws"] & flaw.value > 0):
            if flaw is Flaw.MEDIA:
                raise InputError(
                    "this row has an image, a video or audio, but prompts must be text only.", flawed[0].place
                )
            yield warning(flaw, flawed[0].place, len(flawed))


def warning(flaw: Flaw, first_place: Origin | None, rows: int) -> str:
    others = f" and {rows - 1} more of the rows have" if rows > 1 else " has"
    return f"Warning: {first_place}{others} {WARNINGS[flaw]}."


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_empty, value.values() if isinstance(value, dict) else value))
    return not value or (not isinstance(value, bytes) and bool(EMPTY_VALUE.fullmatch(clean(value))))
