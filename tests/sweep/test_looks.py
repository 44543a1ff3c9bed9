"""`seeds: {looks: [...]}`"""

import numpy as np
import pytest
from made_up_sweeps import follow
from scipy import stats

from ablate.analysis.findings import analyse
from ablate.analysis.post_hoc import with_criterion
from ablate.analysis.sequential import levels_at
from ablate.records.manifest import load_manifest
from ablate.reports.answers import answers

LOOKS = "margin: 0.05\nseeds: {looks: [3, 4, 5, 6, 8]}\n"
SWEEP = LOOKS + "design: {add_one: [group_mean, no_clip, whiten]}\n"
NOISE = dict(
    zip(("", "group_mean", "no_clip", "whiten"), np.random.RandomState(1).normal(0, 0.008, (4, 8)), strict=True)
)
# A large effect, none, and one that is too noisy to decide. The seed's own share is far larger than the margin.
EFFECTS = {"": [0] * 8, "group_mean": [0.2] * 8, "no_clip": [0] * 8, "whiten": [0.03, 0.03, 0.03, *[0.2, -0.1] * 3]}


def score(tricks, seed):
    (trick,) = tricks or {""}
    shaky = 0.04 * (-1) ** seed * (trick == "whiten")
    return 0.2 + 0.07 * (seed % 8) + EFFECTS[trick][seed % 8] + NOISE[trick][seed % 8] + shaky


def decisions(findings):
    return [(each.verdict, each.n, each.n_baseline, each.provisional) for each in findings.comparisons]


@pytest.mark.parametrize(
    ("open_tests", "two_sided", "one_sided"),
    [
        (1, [0.0056, 0.0070, 0.0101, 0.0140, 0.0282], [0.0070, 0.0092, 0.0135, 0.0190, 0.0378]),
        (4, [0.0014, 0.0016, 0.0023, 0.0032, 0.0065], [0.0018, 0.0021, 0.0031, 0.0042, 0.0085]),
    ],
)
def test_the_levels_spend_alpha_with_the_square_of_the_seeds(open_tests, two_sided, one_sided):
    assert np.transpose(levels_at((3, 4, 5, 6, 8), open_tests)) == pytest.approx(
        np.array([two_sided, one_sided]), abs=1e-4
    )


def test_each_arm_stops_at_its_verdict_and_the_baseline_runs_while_any_arm_does(tmp_path):
    findings, batches = follow(tmp_path, SWEEP, score)
    (large, none, noisy) = decisions(findings)
    assert (large, noisy) == (("helps", 3, 3, False), ("inconclusive", 8, 8, False))
    assert none[1] == none[2] <= 8
    assert (batches[0], sum(batches), len(findings.runs)) == (12, 8 + 3 + none[1] + 8, sum(batches))
    again, batches = follow(tmp_path, SWEEP, score)
    assert (again.comparisons, batches) == (findings.comparisons, [])
    assert "seeds_added" not in [trap.kind for trap in again.traps]


def test_with_two_arms_it_is_the_paired_t_test_at_the_level_of_the_look(tmp_path):
    (comparison,) = follow(tmp_path, LOOKS + "design: {add_one: [group_mean]}", score)[0].comparisons
    expected = stats.ttest_rel(*([score(tricks, seed) for seed in range(3)] for tricks in ({"group_mean"}, set())))
    assert (comparison.n, comparison.confidence) == (3, pytest.approx(1 - 0.04 * 9 / 64))
    assert (comparison.p, comparison.low, comparison.high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval(comparison.confidence))
    )


def test_an_arm_that_copies_the_baseline_does_not_shrink_the_errors_of_the_others(tmp_path):
    def first(folder, arms):
        text = f"seeds: {{looks: [4]}}\ndesign: {{add_one: {arms}}}"
        comparison, *_ = follow(tmp_path / folder, text, lambda tricks, seed: score(tricks - {"dual_clip"}, seed))[
            0
        ].comparisons
        return comparison.p

    assert first("a", "[no_clip, dual_clip]") == pytest.approx(first("b", "[no_clip]"))


@pytest.mark.parametrize("dies_after", [5, 12, 14, 19])
def test_a_killed_sweep_gives_no_verdict_between_looks_and_carries_on_to_the_same_decisions(tmp_path, dies_after):
    whole, whole_batches = follow(tmp_path / "whole", SWEEP, score)
    with pytest.raises(KeyboardInterrupt):
        follow(tmp_path, SWEEP, score, dies_after=dies_after)
    for halfway, final in zip(
        analyse(load_manifest(tmp_path, "sweep"), tmp_path).comparisons, whole.comparisons, strict=True
    ):
        assert halfway == final or (halfway.verdict, halfway.provisional) == ("inconclusive", True)
    resumed, batches = follow(tmp_path, SWEEP, score)
    assert (resumed.comparisons, dies_after + sum(batches)) == (whole.comparisons, sum(whole_batches))


def test_runs_cached_beyond_a_verdict_do_not_change_it(tmp_path):
    follow(tmp_path, "name: fixed\n" + SWEEP, score, seeds=8)
    findings, batches = follow(tmp_path, SWEEP, score)
    assert (findings.comparisons, batches) == (follow(tmp_path / "fresh", SWEEP, score)[0].comparisons, [])


def test_a_failed_run_holds_the_sweep_at_its_look(tmp_path):
    findings, batches = follow(
        tmp_path, SWEEP, lambda tricks, seed: None if seed == 1 and tricks == {"whiten"} else score(tricks, seed)
    )
    assert ({(each.verdict, each.next_look) for each in findings.comparisons}, batches) == ({("inconclusive", 3)}, [12])


def test_rerun_decides_anew_from_new_runs_alone(tmp_path):
    def other(tricks, seed):
        return score({"whiten"} if tricks else tricks, seed) + 0.001 * len(str(tricks)) * seed

    follow(tmp_path, "name: fixed\n" + SWEEP, score, seeds=8)
    rerun, batches = follow(tmp_path, SWEEP, other, rerun=True)
    fresh, fresh_batches = follow(tmp_path / "fresh", SWEEP, other)
    assert (rerun.comparisons, sum(batches)) == (fresh.comparisons, sum(fresh_batches))


def test_the_arms_of_a_claim_run_every_seed(tmp_path):
    claim = "claims: [{title: It helps, expect: [{arm: with_group_mean, direction: higher}]}]"
    findings, _ = follow(tmp_path, SWEEP + claim, score)
    assert (findings.comparisons[0].n, sum(run.variant.arm == "with_group_mean" for run in findings.runs)) == (3, 8)
    assert findings.claims[0].verdict == "supported"


def test_another_margin_is_tested_once_on_all_the_seeds_that_ran(tmp_path):
    text = LOOKS + "design: {add_one: [no_clip]}"
    (declared,) = follow(tmp_path, text, score)[0].comparisons
    (narrower,) = analyse(
        with_criterion(load_manifest(tmp_path, "sweep"), {"margin": 0.001}, tmp_path), tmp_path
    ).comparisons
    assert (declared.verdict, narrower.verdict, narrower.provisional) == ("equivalent", "inconclusive", False)
    follow(tmp_path / "noisy", SWEEP, score)
    wider = with_criterion(load_manifest(tmp_path / "noisy", "sweep"), {"margin": 0.9}, tmp_path / "noisy")
    assert decisions(analyse(wider, tmp_path / "noisy"))[::2] == [
        ("equivalent", 3, 3, False),
        ("equivalent", 8, 8, False),
    ]


def test_collapses_after_a_verdict_still_count(tmp_path):
    def collapsing(tricks, seed):
        return 0.02 if tricks and seed in (3, 5) else 0.4 + 0.2 * len(tricks) + NOISE["whiten" * len(tricks)][seed]

    claim = "claims: [{title: It helps, expect: [{arm: with_group_mean, direction: higher}]}]"
    findings, _ = follow(tmp_path, LOOKS + "design: {add_one: [group_mean]}\n" + claim, collapsing)
    (answer,) = answers(findings)
    assert (answer.effect.verdict, "2 of its 8 runs collapsed" in answer.limits) == ("helps", True)
    assert "its verdict is from the first 3" in answer.caveats
