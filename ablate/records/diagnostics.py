"""Sums diagnostics: over a run's steps for its diagnostics.json, and over an arm's runs for the report."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

BOUNDS = ("upper", "lower")
OUTCOMES = ("rewarded", "unrewarded")
PROBABILITY_BINS = 10
TOKENS_KEPT = 100


def pool(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {
        "clipped": {bound: _most_clipped(parts, bound) for bound in BOUNDS},
        "probabilities": [sum(column) for column in zip(*(part["probabilities"] for part in parts), strict=True)],
        "truncated": {
            name: {key: sum(part["truncated"][name][key] for part in parts) for key in ("count", "repeating")}
            for name in OUTCOMES
        },
    }


def _most_clipped(parts: Sequence[dict[str, Any]], bound: str) -> list[tuple[int, str, int]]:
    counts: Counter[tuple[int, str]] = Counter()
    for part in parts:
        for id_, text, count in part["clipped"][bound]:
            counts[id_, text] += count
    return [(id_, text, count) for (id_, text), count in counts.most_common(TOKENS_KEPT)]
