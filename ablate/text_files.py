"""Reads a user's text file, however their editor or spreadsheet saved it."""

import math
import re
from pathlib import Path

from charset_normalizer import from_bytes

from ablate.errors import InputError, Origin

# Accents, Greek, Cyrillic, punctuation, maths, the BOM and emoji. Real cp1252 text almost never has their UTF-8 bytes.
COMMON_NON_ASCII = re.compile("[\xa0-\u017f\u0370-\u04ff\u2000-\u2bff\ufeff\U0001f000-\U0001ffff]")
# What \boxed, \frac, \times and the like become if JSON or YAML reads their backslash as an escape.
LOST_BACKSLASH = re.compile(
    r"\x08|[\a\v\f\x1b][a-z]|\t(?:imes|ext|heta|frac|riangle|ilde|au\b|o\b|an ?[\d(\\{^]|an x\b)|"
    r"\r(?:ight|angle|floor|ceil|ho\b)|\n(?:eq(?![a-z])|abla\b)|\u2028ambda|\u2029[hs]?i\b"
)


def has_lost_backslash(text: str) -> bool:
    if text.isprintable():
        return False
    rest = text.replace("\n", " ")  # The regex is too slow for a million questions, and most have only newlines.
    return (not rest.isprintable() or "\neq" in text or "\nabla" in text) and bool(LOST_BACKSLASH.search(text))


def read_text(path: Path, *, allow_cp1252: bool = False) -> str:
    """The file's text, without a byte-order mark and with \\n line endings."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    encodings = ["utf_8", "utf_16", "utf_32", *(["cp1252"] if allow_cp1252 else [])]
    # These options take the first encoding that is valid. The defaults judge by content, and garble some UTF-8 maths.
    match = from_bytes(
        raw, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    if match is None or (match.encoding == "cp1252" and _is_damaged_utf8(raw)):
        line = raw.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise InputError("this line is not valid UTF-8. Fix it, or save the file as UTF-8.", Origin(str(path), line))
    if "\0" in (text := str(match)):
        message = "this line has a NUL character. Is the file binary, or UTF-16 without a byte-order mark? Use UTF-8."
        raise InputError(message, Origin(str(path), text.partition("\0")[0].count("\n") + 1))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_damaged_utf8(raw: bytes) -> bool:
    """Almost any bytes are valid cp1252, so a UTF-8 file with a stray byte would otherwise be silently garbled."""
    valid = re.sub(r"[\0-\x7f]+", "", raw.decode(errors="ignore"))
    return bool(COMMON_NON_ASCII.search(valid)) or len(valid) > raw.decode(errors="replace").count("\ufffd")
