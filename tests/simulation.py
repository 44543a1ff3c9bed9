"""Whole sweeps on made-up scores, planned and judged by the product's own code. Scores have a std of 1."""

import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ablate.analysis.runs import Metrics, Rules, Run
from ablate.analysis.sequential import next_seed_counts
from ablate.analysis.verdicts import judge_changes
from ablate.records.run_folder import Outcome
from support import plan_of

TRICKS = [
    "clip_higher",
    "token_level_loss",
    "overlong_filter",
    "dual_clip",
    "kl_loss",
    "overlong_penalty",
    "entropy_bonus",
]
NO_METRICS, FINISHED = Metrics({}), Outcome("finished")


class Rates(NamedTuple):
    any_difference: float
    """The share of sweeps that give a direction to an arm with no effect."""
    any_equivalent: float
    """The share of sweeps that call an arm `equivalent` whose effect is at least the margin."""
    any_false_verdict: float
    conclusive: float
    """The share of comparisons with a verdict."""
    runs: float
    covered: float
    estimate: float
    """The mean estimate for the first arm."""


def normal(rng, size):
    return rng.normal(size=size)


def noisier(rng, size):
    return 2 * rng.normal(size=size)


def collapsing(rng, size):
    """One run in ten falls by 10 stds. The mean is 0."""
    return rng.normal(size=size) - 10 * (rng.random(size) < 0.1) + 1


def design(keys, arms=4, kind="add_one"):
    return f"{keys}\ndesign: {{{kind}: {TRICKS[:arms]}}}"


@cache
def planned(text):
    with tempfile.TemporaryDirectory() as folder:
        return plan_of(Path(folder), text).manifest


def simulate(text, effects=0.0, *, sweeps, correlation=0.0, draws=(normal, normal), counts=None, interaction=0.0):
    """`counts` gives the baseline and the arms different numbers of seeds, as a table from another trainer may."""
    whole, rng, rows = planned(text), np.random.default_rng(0), []
    names = whole.factors or [variant.arm for variant in whole.variants[1:]]
    effects = dict(zip(names, np.broadcast_to(effects, len(names)).tolist(), strict=True))
    first_counts = [counts[n > 0] if counts else (whole.looks or [None])[0] for n in range(len(whole.variants))]
    for _ in range(sweeps):
        shared, scores = rng.normal(size=1000), []
        for n, variant in enumerate(whole.variants):
            seeds = variant.seeds or whole.seeds
            mean = sum(effects.get(name, 0) for name in (variant.factors if whole.factors else [variant.arm]))
            if interaction:
                mean += interaction * (-1) ** sum(name in variant.factors for name in names[:2])
            noise = draws[n > 0](rng, len(seeds))
            scores.append(mean + correlation**0.5 * shared[seeds] + (1 - correlation) ** 0.5 * noise)
        manifest, runs = _first_seeds(whole, scores, first_counts)
        while whole.looks and (more := next_seed_counts(manifest, runs)):
            manifest, runs = _first_seeds(whole, scores, more)
        rows.append(_outcome(judge_changes(manifest, runs), effects, whole.criterion.margin or np.inf, len(runs)))
    return Rates(*np.mean(rows, 0))


def _first_seeds(whole, scores, counts):
    variants = [
        x.model_copy(update={"run_ids": x.run_ids[:count]}) for x, count in zip(whole.variants, counts, strict=True)
    ]
    runs, rules = [], Rules.of(whole)
    for variant, variant_scores in zip(variants, scores, strict=True):
        for run_id, seed, score in zip(
            variant.run_ids, variant.seeds or whole.seeds, variant_scores.tolist(), strict=False
        ):
            runs.append(Run(run_id, variant, seed, FINISHED, NO_METRICS, whole.criterion, [0, 1], rules=rules))
            vars(runs[-1])["score"] = score
    return whole.model_copy(update={"variants": variants}), runs


def _outcome(judged, effects, margin, runs):
    tests = [(effects.get(each.change.name, 0), each.fields, each.estimate) for each in judged]
    equivalent = any(abs(effect) >= margin and fields["verdict"] == "equivalent" for effect, fields, _ in tests)
    return (
        any(effect == 0 and fields["direction"] for effect, fields, _ in tests),
        equivalent,
        equivalent or any(effect == 0 and fields["verdict"] in ("helps", "hurts") for effect, fields, _ in tests),
        np.mean([fields["verdict"] != "inconclusive" for _, fields, _ in tests]),
        runs,
        tests[0][2].interval[0] < tests[0][0] < tests[0][2].interval[1],
        tests[0][2].effect,
    )
