"""Seeded simulations of whole sweeps. Run as a script, this prints the table in docs/statistics.md."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from ablate.analysis.power import PowerModel, detectable_effect, final_seeds, holm_levels, pilot_widening
from ablate.analysis.statistics import pooled_spread, welch
from ablate.analysis.verdicts import judge
from ablate.records.manifest import Criterion

SWEEPS, MARGIN, MOST = 4000, 2.0, 16
SLACK = 2.5 * (0.05 * 0.95 / SWEEPS) ** 0.5


def normal(rng, size):
    return rng.normal(size=size)


def collapsing(rng, size):
    """One run in ten falls by 10 stds. The mean is 0."""
    return rng.normal(size=size) - 10 * (rng.random(size) < 0.1) + 1


@cache
def seeds_for(spread, margin, arms, pilot):
    return final_seeds(PowerModel(spread, margin, arms), pilot, MOST)


@cache
def simulate(seeds, effect=0.0, *, arms=1, pilot=False, margin=None, draws=(normal, normal), sweeps=SWEEPS):
    """The share of sweeps with any `helps` or `hurts`, with any `equivalent`, and whose first interval is right."""
    rng, criterion, found = np.random.default_rng(0), Criterion(margin=margin), []
    for _ in range(sweeps):
        size = MOST if pilot else seeds
        baseline, others = draws[0](rng, size), effect + draws[1](rng, (arms, size))
        count, widening = seeds, pilot_widening((arms + 1) * (seeds - 1)) if pilot else 1
        if pilot:
            spread = pooled_spread([baseline[:seeds], *others[:, :seeds]])
            count = seeds_for(round(spread * widening, 2), margin, arms, seeds)
        estimates = [welch([(1, each[:count]), (-1, baseline[:count])]) for each in others]
        estimates = [replace(each, error=each.error * widening) for each in estimates]
        verdicts = {each["verdict"] for each in judge(estimates, criterion)}
        low, high = estimates[0].interval
        found.append((bool(verdicts & {"helps", "hurts"}), "equivalent" in verdicts, low < effect < high))
    return np.mean(found, 0)


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("options", [{}, {"arms": 4}, {"pilot": True, "margin": 1.0}])
def test_with_no_effect_a_sweep_seldom_claims_one_and_intervals_cover(seeds, options):
    alarms, _, covered = simulate(seeds, **options)
    assert alarms < 0.05 + SLACK
    assert 0.95 - SLACK < covered < 0.98


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("pilot", [False, True])
def test_an_effect_on_the_margin_is_seldom_called_equivalent(seeds, pilot):
    assert 0.01 < simulate(seeds, MARGIN, margin=MARGIN, pilot=pilot)[1] < 0.05 + SLACK


@pytest.mark.parametrize(("effect", "margin"), [(1.5, None), (0, 1.5), (1, 1.5)])
def test_the_stated_chance_of_a_verdict_is_the_simulated_one(effect, margin):
    power_model = PowerModel(1, margin, 1)
    seeds = power_model.seeds_to_decide(effect, 2)
    assert power_model.chance(effect, seeds - 1) < 0.8 <= power_model.chance(effect, seeds)
    assert sum(simulate(seeds, effect, margin=margin)[:2]) == pytest.approx(power_model.chance(effect, seeds), abs=0.03)


def test_the_detectable_effect_is_found_four_times_in_five():
    effect = detectable_effect(error=(2 / 6) ** 0.5, freedom=10, levels=holm_levels(1))
    assert simulate(6, effect)[0] == pytest.approx(0.8, abs=0.03)


def test_no_number_of_seeds_decides_no_effect_without_a_margin():
    assert PowerModel(1, None, 1).seeds_to_decide(0, 3) is None


ROWS = {
    "False `helps` or `hurts`, with one comparison": (0, {}),
    "False `helps` or `hurts` in any of four comparisons": (0, {"arms": 4}),
    "False `helps` or `hurts`, with one comparison, a pilot and a margin of 1 SD": (0, {"pilot": True, "margin": 1.0}),
    "The confidence interval contains the true effect": (2, {}),
    "The confidence interval contains the true effect, with a pilot and a margin of 1 SD": (
        2,
        {"pilot": True, "margin": 1.0},
    ),
    "False `equivalent` when the true effect equals the margin": (1, {"effect": MARGIN, "margin": MARGIN}),
    "False `equivalent` when the true effect equals the margin, with a pilot": (
        1,
        {"effect": MARGIN, "margin": MARGIN, "pilot": True},
    ),
    "Power to show equivalence when the true effect is zero": (1, {"margin": MARGIN}),
    "Power to detect an effect of 1 SD": (0, {"effect": 1}),
    "Power to detect an effect of 2 SD": (0, {"effect": 2}),
    "Both arms skewed: false `helps` or `hurts`": (0, {"draws": (collapsing, collapsing)}),
    "One arm skewed: false `helps` or `hurts`": (0, {"draws": (normal, collapsing)}),
    "One arm skewed, and worse by the margin: false `equivalent`": (
        1,
        {"draws": (normal, collapsing), "effect": -2, "margin": MARGIN},
    ),
}

if __name__ == "__main__":
    for title, (column, settings) in ROWS.items():
        shares = [simulate(seeds, **settings, sweeps=10_000)[column] for seeds in (3, 5, 10)]
        print(f"| {title} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)
