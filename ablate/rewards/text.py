"""The built-in rewards that read a response's text. Each reads the prompt's prefill as the start of the response."""

import re
from collections.abc import Callable

from ablate.config.rewards import ExactReward, FormatReward, MathReward, PatternReward, TaskReward
from ablate.rewards.marks import FORMATTED, REWARDED_UNMARKED, Attempt, Mark
from ablate.tasks.answers import after_thinking, is_marked, is_thinking, marked_answer


def maths(reward: MathReward | TaskReward, is_correct: Callable[[str, str], bool], attempt: Attempt) -> Mark:
    text = attempt.prefill + attempt.response
    if not (marked := is_marked(text)) and reward.require_marked:
        return _mark(False, marked=False)
    return _mark(is_correct(attempt.problem.answer, text), marked=marked)


def exact(reward: ExactReward, attempt: Attempt) -> Mark:
    text = attempt.prefill + attempt.response
    answer, marked = marked_answer(text) or after_thinking(attempt.response), is_marked(text)
    is_same = _same(answer, attempt.problem.answer, reward.ignore_case)
    return _mark(is_same and (marked or not reward.require_marked), marked=marked)


def pattern(reward: PatternReward, attempt: Attempt) -> Mark:
    text, flags = attempt.prefill + attempt.response, re.DOTALL | re.IGNORECASE * reward.ignore_case
    # A pattern may be anchored at the start of the model's own text, or may take in the prefill or the thinking.
    readings = [after_thinking(attempt.response), after_thinking(text), text]
    matches = [match for reading in readings for match in list(re.finditer(reward.regex, reading, flags))[-1:]]
    answers = [m[m.lastindex or 0] or "" for m in matches if m.end() > len(m.string) - len(after_thinking(m.string))]
    is_same = any(_same(answer, attempt.problem.answer, reward.ignore_case) for answer in answers)
    marked = bool(answers) and not is_thinking(text)
    return _mark(is_same and (marked or not reward.require_marked), marked=marked)


def has_format(reward: FormatReward, attempt: Attempt) -> Mark:
    text = attempt.prefill + attempt.response
    if not reward.regex:
        return Mark(float(is_marked(text)))
    return Mark(float(any(re.search(reward.regex, reading, re.DOTALL) for reading in (text, attempt.response))))


def _mark(is_right: bool, *, marked: bool) -> Mark:
    return Mark(float(is_right), {FORMATTED: float(marked), REWARDED_UNMARKED: float(is_right and not marked)})


def _same(answer: str, gold: str, ignore_case: bool) -> bool:
    return answer.casefold().split() == gold.casefold().split() if ignore_case else answer.split() == gold.split()
