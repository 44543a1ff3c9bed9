"""Notation that Math-Verify misreads: choice letters, units and words such as `million`."""

import re

_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}"
_SPACE = r"(?:\s|~|\\ |\\q?quad\b)"
_MARKUP = re.compile(r"\\(?:text[a-z]*|math[a-z]+|mbox|left|right|q?quad)\b|\\[ ()\[\]]|[{}$*~]")
_LETTER = re.compile(r"\(?([A-J])\)?\.?")
_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:[(\[] ?([A-Ja-j]) ?[)\]]|([A-J])(?= ?[):,]| ?\.(?!\d)|$| (?:\d|because|since|or)))(.*)"
)
_ANOTHER_CHOICE = re.compile(r"\([A-J]\)|(?:\bor|\band|^\W*[,/]) *[A-J]\b|\b[A-J][.)] ")
_STATED_CHOICE = re.compile(r"(?i:\b(?:answer|option|choice)(?: is)?)[ :]+(?=[(\[]|[A-J]\b|(?i:option|choice) )")
_DEGREES = re.compile(r"(?:°|\^\s*\\circ|\^\s*\{\s*\\circ\s*\}|\\degree\b)(?:\s*[CF]$)?")
_ORDINAL = re.compile(r"(?:(?<=1)st|(?<=2)nd|(?<=3)rd|(?<=\d)th|(?<=\d)\^\{?(?:\\text\{)?(?:st|nd|rd|th)\}+)$")
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = re.compile(rf"(?<=[\d}}])\$?{_SPACE}*(\\[a-z]+\{{)?{_SPACE}*({'|'.join(_SCALES)})s?\b", re.IGNORECASE)
_SCALED_NUMBER = re.compile(rf"(\d[\d,]*(?:\.\d+)?) ({'|'.join(_SCALES)})\b", re.IGNORECASE)
_POWER = r"(?:\^\s*\{?-?\d\}?|[²³])?"
_TEXT_UNIT = re.compile(rf"{_SPACE}*(?:{_TEXT}{_POWER}(?:{_SPACE}|/|\\cdot)*)+$")
_PLAIN_UNIT = re.compile(rf"(?:(?<=[\d}}])|(?<=\\pi)(?= )){_SPACE}*(?:[A-Za-z]+{_POWER}[ /.]*)+$")
# These words change the value, or make the answer a hedge.
_NOT_UNITS = re.compile(
    r"\b(?:[ei]|pi|or|not|least|most|factorial|dozens?|half|halves|thirds?|(?:four|fif|six|seven|eigh|nin|ten)ths?)\b"
    r"|^(?:squared|cubed|(?:arc)?(?:sin|cos|tan)h?\b|log\b|exp\b|sqrt)|\d"
)
_MEASURES = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, in inch inches, "
    "ft foot feet, yd yard, mi mile, milligram, g gram, kg kilogram, lb pound, oz ounce, ml milliliter millilitre, "
    "l liter litre, s sec second, min minute, h hr hour, day, week, month, yr year, cent, dollar, am, pm"
)
_SYMBOLS = {name: names.split()[0] for names in _MEASURES.split(",") for name in names.split()}


def gold_letter(gold: str) -> str | None:
    """The letter, if the gold answer is that of a multiple-choice question."""
    letter = _LETTER.fullmatch(_without_markup(gold))
    return letter and letter[1]


def chosen_letters(answer: str) -> list[str]:
    """The choices that an answer such as `(C) 14` names. A hedge names several, and a formula names none."""
    text = _without_markup(answer)
    *_, stated = None, *_STATED_CHOICE.finditer(text)
    if not (choice := _CHOICE.fullmatch(text[stated.end() :] if stated else text)):
        return []
    return [(choice[1] or choice[2]).upper(), *_ANOTHER_CHOICE.findall(choice[3])]


def with_scales(text: str, *, is_prose: bool) -> str:
    """Turn `5 million` into a number."""
    if is_prose:
        return _SCALED_NUMBER.sub(lambda m: f"${m[1]} \\times 10^{{{_SCALES[m[2].lower()]}}}$", text)
    return _SCALE.sub(lambda m: f" \\times 10^{{{_SCALES[m[2].lower()]}}}{m[1] or ''}", text)


def split_unit(answer: str, *, allow_letter: bool) -> tuple[str, str]:
    """The value, and the unit after it or an empty string.

    Letters that are not set as text are variables, as in `2ab`, unless they spell a word or a unit's symbol. A single
    letter, as in `10 m`, is a unit only with `allow_letter`, and only after a space.
    """
    if (as_text := re.fullmatch(_TEXT, answer.strip())) and as_text[1][:1].isdigit():
        answer = as_text[1]
    answer = _ORDINAL.sub("", _DEGREES.sub("", answer))
    for pattern in (_TEXT_UNIT, _PLAIN_UNIT):
        if (match := pattern.search(answer)) and re.search(r"\d|\\pi", answer[: match.start()]):
            unit = _without_markup(match.group()).lower()
            first, is_apart = re.split("[^a-z]", unit)[0], not match.group()[0].isalpha()
            is_symbol = first in _SYMBOLS and (len(first) > 1 or (is_apart and allow_letter))
            is_unit = pattern is _TEXT_UNIT or is_symbol or (is_apart and len(first) > 2)
            if is_unit and not _NOT_UNITS.search(re.sub(r"\^ ?-?\d", "", unit)):
                return answer[: match.start()], unit
    return answer, ""


def units_differ(first: str, second: str) -> bool:
    """Whether they are two different measures, such as hours and minutes."""
    symbols = {_SYMBOLS.get(unit) or _SYMBOLS.get(unit.removesuffix("s")) for unit in (first, second)}
    return len(symbols - {None}) > 1


def _without_markup(text: str) -> str:
    return " ".join(_MARKUP.sub(" ", text).split())
