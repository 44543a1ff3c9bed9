"""Extracts the final answer from a solution or a response."""

import re

YES_NO = frozenset({"yes", "no", "true", "false"})
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BARE_BOX = re.compile(r"\\boxed +([^\s{$][^$\n]*)\$")  # Matches a box without braces, as in a few MATH solutions.
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(.*)")
_TITLE = re.compile(r"[A-Za-z]{2,}.*|\d+[.)]\s+[A-Z].*[^.]")


def gold_answer(text: str) -> str:
    """Return the final answer of a worked solution, or the whole text if no answer is marked."""
    text = text.strip()
    last_line = _HASHES.search(text.rpartition("\n")[2])
    return last_box(text) or (last_line[1].strip() if last_line else after_hashes(text) or text)


def marked_answer(response: str) -> str | None:
    return last_box(response) or after_hashes(response)


def after_hashes(text: str) -> str | None:
    """Return the text after the last `####`, GSM8K's answer marker. Headings such as `#### Step 2` are skipped."""
    text = text.rstrip()
    for match in reversed(list(_HASHES.finditer(text))):
        line = match[1].strip().strip("*")
        is_step = line[:1].isalpha() and any(map(str.isdigit, line))
        if (
            not _TITLE.fullmatch(line)
            or line.rstrip(".").lower() in YES_NO
            or (match.end() == len(text) and not is_step)
        ):
            return line
    return None


def last_box(text: str) -> str | None:
    """Return the contents of the last \\boxed{...} that has a closing brace."""
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), end):
            depth += {"{": 1, "}": -1}.get(brace.group(), 0)
            if depth == 0:
                return text[box.end() : brace.start()].strip()
        end = box.start()  # This box never closes, so no earlier one closes after it.
    bare: list[str] = _BARE_BOX.findall(text)
    return bare[-1].strip() if bare else None
