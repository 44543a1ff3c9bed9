"""Extracts the final answer from a solution or a response."""

import re

YES_NO = frozenset({"yes", "no", "true", "false"})
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BARE_BOX = re.compile(r"\\boxed +([^\s{$][^$\n]*)\$")  # Matches a box without braces, as in a few MATH solutions.
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(.*)")
_TITLE = re.compile(r"[A-Za-z]{2,}.*|\d+[.)]\s+[A-Z].*[^.]")
_THOUGHT = r"(?:seed:)?(?:think|thinking|thought|reasoning)"
_THINKING_START = re.compile(rf"[<\[◁]{_THOUGHT}[>\]▷]|<\|(?:begin_of_thought|start_thinking|think)\|>", re.IGNORECASE)
_THINKING_END = re.compile(rf"[<\[◁]/{_THOUGHT}[>\]▷]|<\|(?:end_of_thought|end_thinking|/think)\|>", re.IGNORECASE)
_ANSWER_START = re.compile("<(?:final_)?answer>", re.IGNORECASE)
_ANSWER_END = re.compile("</(?:final_)?answer>", re.IGNORECASE)
_OPEN_ENDING = re.compile(
    rf"(?:^(?:{_THINKING_START.pattern})(?:(?!{_THINKING_END.pattern}).)*"
    rf"|(?:{_THINKING_START.pattern}|{_ANSWER_START.pattern}|(?<![a-z] )(?<![\"'#])####)\s*"  # Not "after ####".
    rf"|(?:{_ANSWER_START.pattern}\s*)?\$?{_BOX.pattern}[^{{}}\n]*(?:\{{[^{{}}\n]*)*)\Z",
    re.IGNORECASE | re.DOTALL | re.MULTILINE,
)


def gold_answer(text: str) -> str:
    """Return the final answer of a worked solution, or the whole text if no answer is marked."""
    text = answer_section(text).strip()
    last_line = _HASHES.search(text.rpartition("\n")[2])
    return last_box(text) or (last_line[1].strip() if last_line else after_hashes(text) or text)


def marked_answer(response: str) -> str | None:
    section = answer_section(response)
    return last_box(section) or after_hashes(section) or tagged_answer(response)


def is_marked(response: str) -> bool:
    """Whether the response finishes any thinking, and then marks an answer."""
    return bool(marked_answer(response)) and not is_thinking(response)


def answer_section(response: str) -> str:
    """The part of a response that holds its final answer."""
    text = after_thinking(response)
    unclosed = _ANSWER_START.split(text)[-1]
    return tagged_answer(response) or (text if _ANSWER_END.search(unclosed) else unclosed)


def tagged_answer(response: str) -> str | None:
    """The contents of the last pair of answer tags after the thinking. Empty ones are only mentioned."""
    *closed, _ = _ANSWER_END.split(after_thinking(response))
    opened = [parts[-1].strip() for text in closed if len(parts := _ANSWER_START.split(text)) > 1]
    return next((text for text in reversed(opened) if text.strip(".")), None)


def after_thinking(response: str) -> str:
    return _THINKING_END.split(response)[-1]


def is_thinking(response: str) -> bool:
    return bool(_THINKING_START.search(after_thinking(response)))


def open_ending(prompt: str) -> str:
    """The end of a prompt that opens a box, an answer or a thinking section for the response to close."""
    ending = _OPEN_ENDING.search(prompt)
    return ending.group() if ending else ""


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
