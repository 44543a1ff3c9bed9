"""What the arguments about tricks rest on: which tokens are clipped, how sure the policy is, and how it overruns."""

from collections import Counter
from typing import Any

from ablate.recipe.tally import Tally
from ablate.records.diagnostics import BOUNDS, OUTCOMES, PROBABILITY_BINS, TOKENS_KEPT
from ablate.train.rollouts.responder import Response
from ablate.train.rollouts.tokenizer import Tokenizer
from ablate.train.types import Batch, TokenIds

LEAST_REPEATED = 20


def diagnose(sampled: tuple[Response, ...], batch: Batch, tally: Tally, tokenizer: Tokenizer) -> dict[str, Any]:
    """One step's counts."""

    def commonest(ids: Counter[int]) -> list[tuple[int, str, int]]:
        ranked = sorted(ids, key=lambda id_: (-ids[id_], id_))[:TOKENS_KEPT]
        return [(id_, tokenizer.shown((id_,)), ids[id_]) for id_ in ranked]

    bins = (batch.old_logp[batch.mask].exp() * PROBABILITY_BINS).long().clamp(0, PROBABILITY_BINS - 1)
    overruns = {name: {"count": 0, "repeating": 0} for name in OUTCOMES}
    for response in sampled:
        if response.completion.truncated:
            own = overruns["rewarded" if response.grade.score > 0 else "unrewarded"]
            own["count"] += 1
            own["repeating"] += ends_in_repetition(response.completion.ids)
    return {
        "clipped": {bound: commonest(tally.occurrences[f"clip/{bound}"]) for bound in BOUNDS},
        "probabilities": bins.bincount(minlength=PROBABILITY_BINS).tolist(),
        "truncated": overruns,
    }


def as_metrics(diagnosis: dict[str, Any]) -> dict[str, float]:
    overruns = diagnosis["truncated"]
    return {f"repetition/{name}": own["repeating"] / own["count"] for name, own in overruns.items() if own["count"]}


def ends_in_repetition(ids: TokenIds) -> bool:
    """Whether the last 20 or more tokens are one block at least twice over. The last copy may be cut anywhere."""
    for period in range(1, len(ids) // 2 + 1):
        if ids[-1 - period] == ids[-1]:
            span = max(period, LEAST_REPEATED - period)
            if span + period <= len(ids) and ids[-span:] == ids[-span - period : -period]:
                return True
    return False
