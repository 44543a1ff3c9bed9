"""`design: {fractional: [...]}`"""

from itertools import combinations

import numpy as np
import pytest
from made_up_sweeps import follow
from scipy import stats
from simulation import TRICKS, design

from support import plan_of

NOISE = np.random.RandomState(0).normal(0, 0.01, 64)
EIGHT = [*TRICKS, "kl_reward"]


def score(tricks, seed):
    return 0.5 + 0.1 * (TRICKS[0] in tricks) - 0.08 * (TRICKS[4] in tricks) + NOISE[seed]


@pytest.mark.parametrize("count", range(1, 9))
def test_sixteen_runs_with_their_own_seeds_keep_main_effects_clear_of_pairs(tmp_path, count):
    runs = plan_of(tmp_path, f"design: {{fractional: {EIGHT[:count]}}}").manifest.runs()
    assert sorted(seed for _, seed, _ in runs) == list(range(16))
    columns = np.array([[1 if name in variant.factors else -1 for variant, *_ in runs] for name in EIGHT[:count]])
    for order in (1, 2, 3):
        assert not any(np.prod(chosen, 0).sum() for chosen in combinations(columns, order))


def test_seeds_repeat_the_design_on_new_seeds(tmp_path):
    runs = plan_of(tmp_path, design("seeds: [1, 3]", 7, "fractional")).manifest.runs()
    assert sorted(seed for _, seed, _ in runs) == [*range(16, 32), *range(48, 64)]


def test_main_effects_residuals_aliases_and_the_sweep_that_confirms_them(tmp_path):
    findings, batches = follow(tmp_path, design("margin: 0.05", 7, "fractional"), score)
    assert (batches, findings.comparisons, findings.traps) == ([16], [], [])
    verdicts = [each.verdict for each in findings.main_effects]
    assert verdicts == ["helps", *["equivalent"] * 3, "hurts", *["equivalent"] * 2]
    scores = np.array([run.score for run in findings.runs])
    columns = np.array([[1 if name in run.variant.factors else -1 for name in TRICKS] for run in findings.runs])
    effects = 2 * columns.T @ scores / 16
    residuals = scores - scores.mean() - columns @ effects / 2
    half_width = stats.t.ppf(0.975, 8) * 2 * np.sqrt(residuals @ residuals / 8) / 4
    assert [each.high for each in findings.main_effects] == pytest.approx(effects + half_width)
    (fit,) = findings.fits
    assert [run.residual for run in fit.residuals] == pytest.approx(residuals)
    assert sorted(tuple(map(len, alias.effects)) for alias in fit.aliases) == [(1, 3, 3, 3, 3)] * 7 + [(2, 2, 2)] * 7
    confirming = plan_of(tmp_path / "next", findings.confirmation).manifest
    assert [[change.key for change in x.differences] for x in confirming.variants] == [[], [f"tricks.{TRICKS[0]}"]]
    assert min(confirming.seeds) > 15


def test_a_failed_run_leaves_unbiased_provisional_effects(tmp_path):
    findings, _ = follow(tmp_path, design("", 7, "fractional"), lambda *run: None if run[1] == 5 else score(*run))
    assert all(each.provisional for each in findings.main_effects)
    assert [each.effect for each in findings.main_effects] == pytest.approx([0.1, 0, 0, 0, -0.08, 0, 0], abs=0.015)


def test_a_large_effect_is_no_collapse_and_a_part_finished_design_gives_no_effects(tmp_path):
    text = design("", 4, "fractional")
    findings, _ = follow(tmp_path, text, lambda tricks, seed: 0.4 + 0.3 * (TRICKS[0] in tricks) + NOISE[seed])
    assert (findings.traps, {each.collapses for each in findings.main_effects}) == ([], {0})
    partial, _ = follow(tmp_path / "partial", text, lambda *run: score(*run) if run[1] < 5 else None)
    assert ({each.effect for each in partial.main_effects}, partial.confirmation) == ({None}, "")
