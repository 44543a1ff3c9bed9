"""The maths grader: Math-Verify, plus the preprocessing that it needs to read answers as people write them."""

import logging
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from math_verify import ExprExtractionConfig, LatexExtractionConfig, grader, parse, verify
from sympy import Expr, Float, Rational
from sympy.core.evalf import PrecisionExhausted

from ablate.rewards import notation
from ablate.tasks.answers import after_hashes, answer_section, last_box, marked_answer, tagged_answer

SMALL = 1e-3
_E_NOTATION = re.compile(r"^\$?\s*(-?\d+\.?\d*)[eE]([-+]?\d+)\s*\$?$")
_NUMBER = re.compile(r"-?[\d,]*\.?\d+")
_ARITHMETIC = re.compile(r"(?:[\d\s.,(){}+*/-]|\\(?:times|cdot|div))+")
_OPERATION = re.compile(r"[\d)}]\s*[-+*\\]")
_THIN_SPACE = re.compile(r"(?<!\\)\\[,;:!]")
_FRACTION = re.compile(r"\\[dt]?frac")
_PERCENT = re.compile(r"\\?%|(?:\\text\{)?\s*\bpercent\b\}?")
_VALUE_BEFORE_WORDS = re.compile(
    r"\$?-?[\d,]*\.?\d+(?:/\d+)?%?(?: [a-z]+illion| thousand| hundred)?+(?=[.,]?\s+(?!or\b)[A-Za-z]+\b)",
    re.IGNORECASE,
)
_VALUE_BEFORE_SYMBOL = re.compile(r"-?[\d,]*\.?\d+(?=[mgslh]\.?$)")
_PROPER_FRACTION = re.compile(r"-?(0?\.\d+|\\[dt]?frac[\d{}]+|\d+/\d+)")
_TAG = re.compile(r"<\|?/?[a-z_]{3,}\|?>", re.IGNORECASE)
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*")
_LEADING_ZEROS = re.compile(r"(?<![\w.,}])0+(?=\d)")
_MATH_DELIMITER = re.compile(r"(?<!\\)\$|\\\(|\\\[")
_GOLD_WORD = re.compile(r"(?:\\text(?:bf)?\{)?(yes|no|[a-z]{4,})\.?\}?", re.IGNORECASE)
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2,}")
_SENTENCE = re.compile(r"(?<![\\{A-Za-z])(?!or )[A-Za-z]{2,}[:,]?\s|\n")
# Math-Verify would find only the 2 in "It is 2ab."
_LAST_PRODUCT = re.compile(r"(?<=\s)\d+(?:([a-z]{1,2})|π|√\d+)(?=\.?\Z)")
# Math-Verify's removal of units would also remove variables, as in 2ab or 3t.
_LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))
_FULL_WIDTH = {ord(character) + 0xFEE0: character for character in "0123456789.-%"}
_are_close = grader.sympy_numeric_eq


def is_correct(gold: str, response: str) -> bool:
    gold, response = gold.translate(_FULL_WIDTH), response.translate(_FULL_WIDTH)
    section = answer_section(response)
    marked = marked_answer(response)
    if (letter := notation.gold_letter(gold)) and (chosen := notation.chosen_letters(marked or section)):
        return chosen == [letter]
    if _E_NOTATION.match(gold) and "".join((marked or "").split()) == gold:
        return True  # An exact match is right whether the e means a power of ten or Euler's number.
    if (gold_word := _GOLD_WORD.fullmatch(gold)) and (response_word := _GOLD_WORD.fullmatch(marked or "")):
        return gold_word[1].casefold() == response_word[1].casefold()
    answer, is_prose = _answer_text(section, is_tagged=tagged_answer(response) is not None)
    if _lacks_the_word(answer, gold):
        return False
    gold, answer = map(notation.without_choice_label, (gold, answer))
    # 12.5% may be written as 12.5 or as 0.125. But a gold answer below 1 is a fraction, so 0.5% is not 0.5.
    if bool(_PERCENT.search(gold)) != bool(_PERCENT.search(answer)) and not _PROPER_FRACTION.fullmatch(gold):
        return _matches(_PERCENT.sub("", gold), _PERCENT.sub("", answer), is_prose) or _matches(gold, answer, is_prose)
    return _matches(gold, answer, is_prose)


def _answer_text(section: str, *, is_tagged: bool) -> tuple[str, bool]:
    """The text to parse, and whether it is prose in which Math-Verify must find the answer, or else bare LaTeX."""
    if (boxed := last_box(section)) is not None:
        return boxed, False
    text = _TAG.sub(" ", _BOLD.sub(r"\1", section)).strip()
    if line := after_hashes(text):
        value = _VALUE_BEFORE_WORDS.match(line) or _VALUE_BEFORE_SYMBOL.match(line)
        text, is_tagged = value.group() if value else line, True
    is_latex = not _SENTENCE.search(text) if is_tagged else "\\" in text and "\n" not in text and not _WORD.search(text)
    if (is_latex and not _MATH_DELIMITER.search(text)) or text.rstrip(".").isalpha():
        return text.rstrip("."), False
    if line and " or " in line:
        return text, False
    return _LAST_PRODUCT.sub(_as_maths, _LEADING_ZEROS.sub("", _THIN_SPACE.sub("", text))), True


def _as_maths(product: re.Match[str]) -> str:
    """In a sentence, `12m` is more likely a length than a product."""
    if product[1] and notation.is_symbol(product[1]):
        return product.group()
    return "$" + re.sub(r"√(\d+)", r"\\sqrt{\1}", product.group()).replace("π", "\\pi") + "$"


def _matches(gold: str, answer: str, is_prose: bool) -> bool:
    gold, gold_unit = _value_and_unit(gold, allow_letter=False)
    if not (expected := _parse_bare(gold)):
        raise ValueError(f"the gold answer {gold!r} does not parse")
    if is_prose:
        predicted = _parse_prose(notation.with_scales(answer, is_prose=True))
        if len(predicted) < 2 or not re.search("[A-Za-z°]", str(predicted[-1])):
            return _verify(gold, expected, predicted)
        answer = str(predicted[-1])  # The LaTeX that was found, which may have a unit.
    answer, unit = _value_and_unit(answer, allow_letter=getattr(expected[0], "is_number", False) is True)
    return not notation.units_differ(gold_unit, unit) and _verify(gold, expected, _parse_bare(answer))


def _value_and_unit(latex: str, *, allow_letter: bool) -> tuple[str, str]:
    spaced = re.sub(rf"{_THIN_SPACE.pattern}(?=[A-Za-z])", " ", latex)
    return notation.split_unit(
        notation.with_scales(_THIN_SPACE.sub("", spaced), is_prose=False), allow_letter=allow_letter
    )


def _verify(gold: str, expected: list[Any], predicted: list[Any]) -> bool:
    return not _is_unworked(predicted, gold) and verify(expected, predicted, timeout_seconds=None, raise_on_error=True)


def _are_equal(gold: Any, predicted: Any, *precision: int) -> bool:
    """Math-Verify's test of two values, made exact. It rounds, so it finds all tiny numbers equal."""
    are_close: bool = _are_close(gold, predicted, *precision)
    if not all(isinstance(value, Expr) and not value.is_Matrix for value in (gold, predicted)):
        return are_close
    has_decimals = gold.has(Float) or predicted.has(Float)
    if not are_close and not has_decimals:
        return False
    gold, predicted = (x.xreplace({f: Rational(str(f)) for f in x.atoms(Float)}).doit() for x in (gold, predicted))
    if not (gold.is_number and predicted.is_number):
        return bool(gold == predicted or (are_close and has_decimals))
    try:
        error = abs((gold - predicted).evalf(strict=True))
    except PrecisionExhausted:  # The difference cannot be told from 0, as in sin(1)^2 + cos(1)^2 - 1.
        return True
    is_rounded = are_close and has_decimals and not gold.is_Integer  # As 0.333333 is for 1/3.
    return bool(error == 0 or (is_rounded and error < SMALL * abs(gold.evalf())))


grader.sympy_numeric_eq = _are_equal  # So that it also applies inside equations, tuples, sets and matrices.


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


@lru_cache(maxsize=4096)
def _parse_bare(answer: str) -> list[Any]:
    """Math-Verify reads LaTeX only inside delimiters."""
    answer = _E_NOTATION.sub(r"\1 \\times 10^{\2}", answer)  # Otherwise the e is read as Euler's number.
    return _parse_prose(f"\\boxed{{{answer}}}")


def _parse_prose(text: str) -> list[Any]:
    return list(parse(text, [_LATEX, ExprExtractionConfig()], parsing_timeout=None, raise_on_error=True))


def warm_up() -> None:
    """Load the parser in advance, so that its start-up time does not count towards the first response's timeout."""
    logging.disable(logging.WARNING)
    is_correct(r"\frac{1}{2}", "So $0.5$")
