"""The rewards that compare text: exact match, a pattern, and a format."""

import re

from ablate.config.rewards import ExactReward, FormatReward, PatternReward
from ablate.rewards.marks import FORMATTED, Attempt, Mark
from ablate.tasks.answers import marked_answer


def exact(reward: ExactReward, attempt: Attempt) -> Mark:
    answer = marked_answer(attempt.response) or attempt.response
    return Mark(float(_same(answer, attempt.problem.answer, reward.ignore_case)))


def pattern(reward: PatternReward, attempt: Attempt) -> Mark:
    *_, match = None, *re.finditer(reward.regex, attempt.response, re.DOTALL | re.IGNORECASE * reward.ignore_case)
    answer = match and (match[match.lastindex or 0] or "")
    return Mark(
        float(answer is not None and _same(answer, attempt.problem.answer, reward.ignore_case)),
        {FORMATTED: float(answer is not None)},
    )


def has_format(reward: FormatReward, attempt: Attempt) -> Mark:
    text = attempt.response
    return Mark(float(bool(re.search(reward.regex, text, re.DOTALL) if reward.regex else marked_answer(text))))


def _same(answer: str, gold: str, ignore_case: bool) -> bool:
    return answer.casefold().split() == gold.casefold().split() if ignore_case else answer.split() == gold.split()
