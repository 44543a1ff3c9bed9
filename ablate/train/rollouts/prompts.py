"""Finds the prompts that are too long, without tokenising those that cannot be."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ablate.errors import InputError
from ablate.records.metrics import OVERLONG
from ablate.tasks.dataset import Dataset
from ablate.tasks.problem import Problem, Split
from ablate.tasks.problems import Problems
from ablate.train.rollouts.tokenizer import Tokenizer

TOKENS_A_TURN = 32  # More than any chat template spends on a message's role and end.
_overlong: dict[tuple[str, str], NDArray[np.bool_]] = {}  # Forked workers inherit it.


@dataclass(frozen=True)
class Fitted:
    dataset: Dataset
    overlong: Counter[Split]
    longest: int
    """No prompt has more tokens."""

    def metrics(self) -> dict[str, float]:
        return {OVERLONG + split: count for split, count in self.overlong.items() if count}


def fit(dataset: Dataset, tokenizer: Tokenizer) -> Fitted:
    """Counts the overlong prompts, and refuses them or takes them out as `data.overlong` says."""
    counts: Counter[Split] = Counter()
    longest = 0

    def fitted(split: Split, problems: Problems) -> Problems:
        nonlocal longest
        longest = max(longest, int(min(tokenizer.prompt_limit, _bounds(problems, tokenizer).max(initial=0))))
        over = overlong(problems, tokenizer)
        counts[split] += int(over.sum())
        if over.any() and tokenizer.data.overlong == "refuse":
            raise tokenizer.refusal(problems.take(over)[0], int(over.sum()))
        if tokenizer.data.overlong != "filter" or not over.any():
            return problems
        if over.all():
            raise InputError(
                f"every prompt of a set in data.{split} has more than {tokenizer.prompt_limit} tokens.",
                keys=[f"data.{split}", "data.max_prompt_tokens"],
            )
        return problems.take(~over)

    return Fitted(dataset.changed(fitted), counts, longest)


def overlong(problems: Problems, tokenizer: Tokenizer) -> NDArray[np.bool_]:
    key = problems.digest, tokenizer.signature
    if key not in _overlong:
        found = _bounds(problems, tokenizer) > tokenizer.prompt_limit
        found[found] = [len(tokenizer.whole_prompt(each)) > tokenizer.prompt_limit for each in problems.take(found)]
        _overlong[key] = found
    return _overlong[key]


def _bounds(problems: Problems, tokenizer: Tokenizer) -> NDArray[np.int64]:
    """A token holds at least one byte."""
    around = len(tokenizer.whole_prompt(Problem("1", "")))
    copies = tokenizer.data.template.count("{question}")
    bounds: NDArray[np.int64] = (
        around + copies * problems.facts["bytes"] + TOKENS_A_TURN * problems.facts["turns"].clip(1)
    )
    return bounds
