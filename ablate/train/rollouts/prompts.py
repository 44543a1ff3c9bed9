"""Find overlong prompts, tokenising only those that could exceed the limit."""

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

MAX_TOKENS_PER_TURN = 32  # More than any chat template uses for a message's role and end markers.
_overlong_cache: dict[tuple[str, str], NDArray[np.bool_]] = {}  # Forked workers inherit it.


@dataclass(frozen=True)
class Fitted:
    dataset: Dataset
    overlong: Counter[Split]
    longest: int
    """An upper bound on the prompt length, in tokens."""

    def metrics(self) -> dict[str, float]:
        return {OVERLONG + split: count for split, count in self.overlong.items() if count}


def fit(dataset: Dataset, tokenizer: Tokenizer) -> Fitted:
    """Count the overlong prompts, and reject or filter them according to `data.overlong`."""
    counts: Counter[Split] = Counter()
    longest = 0

    def fit_split(split: Split, problems: Problems) -> Problems:
        nonlocal longest
        longest = max(longest, int(min(tokenizer.prompt_limit, _length_bounds(problems, tokenizer).max(initial=0))))
        is_overlong = overlong(problems, tokenizer)
        counts[split] += int(is_overlong.sum())
        if is_overlong.any() and tokenizer.data.overlong == "refuse":
            raise tokenizer.overlong_error(problems.take(is_overlong)[0], int(is_overlong.sum()))
        if tokenizer.data.overlong != "filter" or not is_overlong.any():
            return problems
        if is_overlong.all():
            raise InputError(
                f"every prompt of a set in data.{split} has more than {tokenizer.prompt_limit} tokens.",
                keys=[f"data.{split}", "data.max_prompt_tokens"],
            )
        return problems.take(~is_overlong)

    return Fitted(dataset.changed(fit_split), counts, longest)


def overlong(problems: Problems, tokenizer: Tokenizer) -> NDArray[np.bool_]:
    key = problems.digest, tokenizer.signature
    if key not in _overlong_cache:
        is_overlong = _length_bounds(problems, tokenizer) > tokenizer.prompt_limit
        is_overlong[is_overlong] = [
            len(tokenizer.whole_prompt(problem)) > tokenizer.prompt_limit for problem in problems.take(is_overlong)
        ]
        _overlong_cache[key] = is_overlong
    return _overlong_cache[key]


def _length_bounds(problems: Problems, tokenizer: Tokenizer) -> NDArray[np.int64]:
    """An upper bound on each prompt's token count, given that a token covers at least one byte."""
    template_tokens = len(tokenizer.whole_prompt(Problem("1", "")))
    copies = tokenizer.data.template.count("{question}")
    bounds: NDArray[np.int64] = (
        template_tokens + copies * problems.facts["bytes"] + MAX_TOKENS_PER_TURN * problems.facts["turns"].clip(1)
    )
    return bounds
