"""The maths grader: Math-Verify, plus the preprocessing that it needs to read answers as people write them."""

import logging
import math
import re
from functools import lru_cache
from typing import Any

from math_verify import parse, verify
from sympy import Float

from ablate.rewards.marks import FORMATTED, Attempt, Mark
from ablate.tasks.answers import after_hashes, last_box, marked_answer

SMALL = 1e-3
_E_NOTATION = re.compile(r"^\$?\s*(-?\d+\.?\d*)[eE]([-+]?\d+)\s*\$?$")
_NUMBER = re.compile(r"-?[\d,]*\.?\d+")
_ARITHMETIC = re.compile(r"(?:[\d\s.,(){}+*/-]|\\(?:times|cdot|div))+")
_OPERATION = re.compile(r"[\d)}]\s*[-+*\\]")
_THIN_SPACE = re.compile(r"(?<!\\)\\[,;:!]")
_FRACTION = re.compile(r"\\[dt]?frac")
_VALUE_BEFORE_WORDS = re.compile(r"\$?-?[\d,]*\.?\d+(?:/\d+)?%?(?=[.,]?\s+[A-Za-z]+\b)")
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*")
_LEADING_ZEROS = re.compile(r"(?<![\w.,}])0+(?=\d)")
_MATH_DELIMITER = re.compile(r"\$|\\\(|\\\[")
_GOLD_WORD = re.compile(r"(?:\\text(?:bf)?\{)?(yes|no|[a-z]{4,})\}?", re.IGNORECASE)
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2,}")


def mark(attempt: Attempt) -> Mark:
    text = attempt.response
    is_marked = bool(marked_answer(text))
    return Mark(float(is_correct(attempt.problem.answer, text)), {FORMATTED: float(is_marked)})


def is_correct(gold: str, response: str) -> bool:
    gold, response = (_THIN_SPACE.sub("", text) for text in (gold, response))
    if _E_NOTATION.match(gold) and "".join((last_box(response) or "").split()) == gold:
        return True  # An exact match is right whether the e means a power of ten or Euler's number.
    if (gold_word := _GOLD_WORD.fullmatch(gold)) and (
        response_word := _GOLD_WORD.fullmatch(marked_answer(response) or "")
    ):
        return gold_word[1].casefold() == response_word[1].casefold()
    expected = _parse_bare(gold)
    if not expected:
        raise ValueError(f"the gold answer {gold!r} does not parse")
    boxed = last_box(response)
    predicted = _parse_prose(response) if boxed is None else _parse_bare(boxed)
    if _is_unworked(predicted, gold) or _lacks_the_word(boxed or response, gold):
        return False
    is_equal = verify(expected, predicted, timeout_seconds=None, raise_on_error=True)
    return _large_or_small(expected, predicted, bool(is_equal))


def _large_or_small(expected: list[Any], predicted: list[Any], is_equal: bool) -> bool:
    """Correct Math-Verify's verdict on very small and very large numbers.

    It rounds to six decimals, so all tiny numbers compare equal, and large decimals can differ by rounding error.
    """
    if not predicted or not all(getattr(parsed[0], "is_number", False) is True for parsed in (expected, predicted)):
        return is_equal
    try:
        gold_value, predicted_value = (float(parsed[0].evalf()) for parsed in (expected, predicted))
    except (TypeError, ArithmeticError):  # One of the numbers is complex.
        return is_equal
    if 0 < abs(gold_value) < SMALL or (
        gold_value == 0 and 0 < abs(predicted_value) < SMALL and predicted[0].has(Float)
    ):
        return is_equal and math.isclose(gold_value, predicted_value, rel_tol=1e-3)
    has_decimals = expected[0].has(Float) or predicted[0].has(Float)
    return is_equal or (
        has_decimals and math.isfinite(gold_value) and math.isclose(gold_value, predicted_value, rel_tol=1e-14)
    )


def _is_unworked(predicted: list[Any], gold: str) -> bool:
    """Whether the answer is unevaluated arithmetic, such as `80 + 43`.

    Math-Verify would evaluate it and accept it, and a policy then learns within a few steps to echo the question.
    """
    answer_text = str(predicted[-1]) if predicted else ""  # The parsed value is followed by the text that it came from.
    result = answer_text.rstrip("= ").rpartition("=")[2]
    result = _FRACTION.sub("/", result)
    if not _NUMBER.fullmatch(gold) or not _ARITHMETIC.fullmatch(result):
        return False
    return bool(_OPERATION.search(result)) or ("/" in result and "." not in gold)


def _lacks_the_word(text: str, gold: str) -> bool:
    """Math-Verify reads a word as a product of its letters, so it would accept `on` for `No`."""
    word = _GOLD_WORD.fullmatch(gold)
    return word is not None and word[1].casefold() not in text.casefold()


def _hashed_value(response: str) -> str | None:
    """Return the value after `####`, such as the 42 in `#### 42 and more words`."""
    line = after_hashes(response)
    value = _VALUE_BEFORE_WORDS.match(line or "")
    return value.group() if value else line


def _parse_prose(response: str) -> list[Any]:
    response = _BOLD.sub(r"\1", response).strip()
    text = _hashed_value(response) or response
    is_bare_latex = "\\" in text and "\n" not in text and not _WORD.search(text) and not _MATH_DELIMITER.search(text)
    if is_bare_latex or text.rstrip(".").isalpha():
        return _parse_bare(text.rstrip("."))
    return _parse(_LEADING_ZEROS.sub("", text))


@lru_cache(maxsize=4096)
def _parse_bare(answer: str) -> list[Any]:
    """Math-Verify reads LaTeX only inside delimiters."""
    answer = _E_NOTATION.sub(r"\1 \\times 10^{\2}", answer)  # Otherwise the e is read as Euler's number.
    return _parse(f"\\boxed{{{answer}}}")


def _parse(text: str) -> list[Any]:
    return list(parse(text, parsing_timeout=None, raise_on_error=True))


def warm_up() -> None:
    """Load the parser in advance, so that its start-up time does not count towards the first response's timeout."""
    logging.disable(logging.WARNING)
    is_correct(r"\frac{1}{2}", "So $0.5$")
