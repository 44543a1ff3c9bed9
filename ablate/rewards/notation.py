"""Notation that Math-Verify misreads: choice letters, units and words such as `million`."""

import re
import string

_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mbox)\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
_SPACE = r"(?:\s|~|\\ |\\q?quad\b)"
_MARKUP = re.compile(r"\\(?:text[a-z]*|math(?:rm|bf|it|sf)|mbox|left|right|q?quad)\b|\\[ ()\[\]]|[{}$*~]")
_LETTER = re.compile(r"\(?([A-J])\)?\.?|\(([A-J])\) [^(]+")
_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:[(\[] ?([A-Ja-j]) ?[)\]]|([A-J])(?= ?[):,]| ?\.(?!\d)|$| (?:\d|because|since|or)))(.*)"
)
_ANOTHER_CHOICE = re.compile(r"\([A-J]\)|(?:\b(?:or|and|maybe|perhaps)|^\W*[,/]) *[A-J]\b|\b[A-J][.)] ")
_EXPLANATION = re.compile(r"\b(?:since|because|not|both|neither)\b.*", re.IGNORECASE)
_STATED_CHOICE = re.compile(
    r"(?i:\banswer(?: is)?|\b(?:option|choice) is|\b(?:choose|pick|select))[ :]+(?=[(\[]|[A-J]\b|(?i:option|choice) )"
)
_CHOICE_LABEL = re.compile(rf"^(?:\\[a-z]+\s*\{{\s*\([A-J]\)\s*\}}|\([A-J]\)){_SPACE}*(?=[-\d\\$])")
_DEGREES = re.compile(r"°|(?:\{\})?\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree\b")
_TEMPERATURE = re.compile(rf"(?:{_DEGREES.pattern}){_SPACE}*(?:\\[a-z]+\{{\s*)?([CF])\}}?$")
_ORDINAL = re.compile(r"(?:(?<=1)st|(?<=2)nd|(?<=3)rd|(?<=\d)th|(?<=\d)\^\{?(?:\\text\{)?(?:st|nd|rd|th)\}+)$")
_SCALES = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "bn": 9, "trillion": 12}
_SCALE = re.compile(rf"(?<=[\d}}])\$?{_SPACE}*(\\[a-z]+\{{)?{_SPACE}*({'|'.join(_SCALES)})s?\b", re.IGNORECASE)
_SCALED_NUMBER = re.compile(rf"(?:\$(?=[\d,.]+\$))?(\d[\d,]*(?:\.\d+)?)\$? ({'|'.join(_SCALES)})\b", re.IGNORECASE)
_POWER = r"(?:\^\s*\{?-?\d\}?|[²³])?"
_TEXT_UNIT = re.compile(rf"{_SPACE}*(?:{_TEXT}{_POWER}(?:{_SPACE}|/|\\cdot)*)+\.?$")
_PLAIN_UNIT = re.compile(rf"(?:(?<=[\d}}])|(?<=\\pi)(?= )){_SPACE}*(?:[A-Za-z]++{_POWER}[ /.]*)+$")
# These words change the value, or make the answer a hedge.
_NOT_UNITS = re.compile(
    rf"\b(?:[ei]|pi|or|not|least|most|factorial|dozens?|{'|'.join(_SCALES)})\b|\d|^k$"
    r"|^(?:half|halves|thirds?|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths?)(?: of|$)"
    r"|^(?:squared|cubed|(?:arc)?(?:sin|cos|tan)h?\b|log\b|exp\b|sqrt)"
)
_MEASURES = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, in inch inches, "
    "ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, "
    "ml milliliter millilitre cc, l liter litre, s sec second, min minute, h hr hour, day, week, month, yr year, cent, "
    "dollar, am, pm, mph, kph, n newton, j joule, kj, w watt, kw, kwh, v volt, hz, pa, kpa, mol, ohm, "
    "celsius, fahrenheit"
)
_SYMBOLS = {name: names.split()[0] for names in _MEASURES.split(",") for name in names.split()}
_SHORT_WORDS = {"sq", "cu", "per", "of", "men", "deg", "rad", "ton", "box", "cup", "way", "old", "a", "an", "the"}


def gold_letter(gold: str) -> str | None:
    """The letter, if the gold answer is that of a multiple-choice question."""
    letter = _LETTER.fullmatch(_without_markup(gold))
    return letter and (letter[1] or letter[2])


def chosen_letters(answer: str) -> list[str]:
    """The choices that an answer such as `(C) 14` names. A hedge names several, and a formula names none."""
    lines = list(filter(None, map(_without_markup, answer.split("\n"))))
    stated = [line[match.end() :] for line in lines for match in _STATED_CHOICE.finditer(line)]
    choices = [choice for text in stated if (choice := _CHOICE.fullmatch(text))][-1:]
    if not choices and lines and _CHOICE.fullmatch(lines[-1]):  # Several such lines only repeat the options.
        choices = [choice for line in lines[-2:] if (choice := _CHOICE.fullmatch(line))]
    others = [other for choice in choices for other in _ANOTHER_CHOICE.findall(_EXPLANATION.sub("", choice[3]))]
    return [*((choice[1] or choice[2]).upper() for choice in choices), *others]


def without_choice_label(answer: str) -> str:
    """`14` for `(C) 14`."""
    return _CHOICE_LABEL.sub("", answer)


def with_scales(text: str, *, is_prose: bool) -> str:
    """Turn `5 million` into a number."""
    if is_prose:
        return _SCALED_NUMBER.sub(lambda m: f"${m[1]} \\times 10^{{{_SCALES[m[2].lower()]}}}$", text)
    return _SCALE.sub(lambda m: f" \\times 10^{{{_SCALES[m[2].lower()]}}}{m[1] or ''}", text)


def split_unit(answer: str, *, allow_letter: bool) -> tuple[str, str]:
    """The value, and the unit after it or an empty string.

    Letters that are not set as text are variables, as in `2ab`, unless they spell words or units' symbols. A single
    letter, as in `10 m`, is a unit only with `allow_letter`, and only after a space.
    """
    if (as_text := re.fullmatch(_TEXT, answer.strip())) and as_text[1][:1].isdigit():
        answer = as_text[1]
    answer = re.sub(r"^[€£¥₹]\s*", "", answer).replace("℃", "°C").replace("℉", "°F")
    if scale := _TEMPERATURE.search(answer):
        return answer[: scale.start()], {"C": "celsius", "F": "fahrenheit"}[scale[1]]
    answer = _ORDINAL.sub("", _DEGREES.sub("", re.sub(r"(?<=\d)\s*\\Omega$", " ohm", answer)))
    for pattern in (_TEXT_UNIT, _PLAIN_UNIT):
        if (match := pattern.search(answer)) and re.search(r"\d|\\pi", answer[: match.start()]):
            unit = re.sub(r"\^ ?-?\d|\.", "", _without_markup(match.group()).lower()).strip()
            is_apart = not match.group()[0].isalpha()
            is_unit = pattern is _TEXT_UNIT or _spells_a_unit(unit, allow_letter=is_apart and allow_letter)
            if is_unit and not _NOT_UNITS.search(unit):
                return answer[: match.start()], unit
    return answer, ""


def is_symbol(word: str) -> bool:
    return _symbol(word) is not None


def units_differ(first: str, second: str) -> bool:
    """Whether both are known units and not the same ones, as with hours and minutes."""
    symbols = [
        [_symbol(word) for word in re.findall("[a-z]+", unit) if word not in _SHORT_WORDS] for unit in (first, second)
    ]
    is_comparable = all(each and None not in each for each in symbols) and len(symbols[0]) == len(symbols[1])
    return is_comparable and symbols[0] != symbols[1]


def _spells_a_unit(text: str, *, allow_letter: bool) -> bool:
    def is_word(word: str) -> bool:  # `abcd` and `mgh` are products of variables.
        return len(word) > 3 and bool(re.search("[aeiou]", word)) and word not in string.ascii_lowercase

    first, *others = words = re.findall("[a-z]+", text)
    if (len(first) == 1 or first == "mg") and (
        not allow_letter or (others and "/" not in text and len(others[0]) == 1)
    ):
        return False
    return first not in ("a", "an") and all(is_symbol(word) or word in _SHORT_WORDS or is_word(word) for word in words)


def _symbol(word: str) -> str | None:
    return _SYMBOLS.get(word) or (_SYMBOLS.get(word.removesuffix("s")) if len(word) > 2 else None)


def _without_markup(text: str) -> str:
    return " ".join(_MARKUP.sub(" ", text).split())
