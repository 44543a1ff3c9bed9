"""`ablate run --arm`"""

from collections import Counter

import pytest
from made_up_sweeps import follow

from ablate.errors import InputError

ARMS = "arms: {plain: {}, centred: {tricks: [group_mean]}, unclipped: {tricks: [no_clip]}}\n"
DESIGNS = {
    "fixed": "seeds: 3\n",
    "pilot": "margin: 0.01\nseeds: {pilot: 3, max: 5}\n",
    "looks": "margin: 0.01\nseeds: {looks: [3, 4, 5]}\n",
}


def score(tricks, seed):
    noise = {"": [0, 0.01, -0.01], "group_mean": [0.01, -0.01, 0], "no_clip": [-0.02, 0, 0.02]}
    return 0.3 + 0.3 * ("group_mean" in tricks) + noise["".join(tricks)][seed % 3]


def ended(findings):
    return Counter(run.variant.arm for run in findings.runs if run.ended)


@pytest.mark.parametrize("design", DESIGNS)
def test_no_verdict_is_final_until_a_plain_run_has_finished_the_other_arms(tmp_path, capsys, design):
    text = DESIGNS[design] + ARMS
    findings, first = follow(tmp_path, text, score, arms=["centred", "plain"])
    assert (ended(findings), len(findings.runs)) == ({"plain": 3, "centred": 3}, 9)
    assert [each.provisional for each in findings.comparisons] == [True, True]
    assert findings.comparisons[0].verdict == ("inconclusive" if design == "looks" else "helps")
    assert "3 runs of other arms must end" in capsys.readouterr().err

    findings, rest = follow(tmp_path, text, score)
    whole, at_once = follow(tmp_path / "at_once", text, score)
    assert sum(first) + sum(rest) == sum(at_once)
    assert (findings.comparisons, findings.traps) == (whole.comparisons, whole.traps)
    assert not any(each.provisional for each in findings.comparisons)


def test_the_arm_that_completes_a_look_goes_on_to_the_next_one_and_waits_there(tmp_path):
    follow(tmp_path, DESIGNS["looks"] + ARMS, score, arms=["plain", "centred"])
    findings, batches = follow(tmp_path, DESIGNS["looks"] + ARMS, score, arms=["unclipped"])
    assert (batches, ended(findings)) == ([3, 1], {"plain": 3, "centred": 3, "unclipped": 4})
    assert [(each.verdict, each.provisional) for each in findings.comparisons] == [
        ("helps", False),
        ("inconclusive", True),
    ]


def test_rerun_replaces_only_the_named_arm(tmp_path):
    follow(tmp_path, DESIGNS["fixed"] + ARMS, score)
    findings, batches = follow(tmp_path, DESIGNS["fixed"] + ARMS, lambda *_: 0.875, arms=["centred"], rerun=True)
    assert batches == [3]
    assert all(run.ended and (run.score == 0.875) == (run.variant.arm == "centred") for run in findings.runs)


@pytest.mark.parametrize(
    ("text", "arm", "message"),
    [
        (ARMS, "centered", "--arm: in sweep, unknown arm 'centered'. Did you mean 'centred'?"),
        ("search: {space: {train.lr: [1e-4, 2e-4]}}", "winner", "the search of sweep has not finished"),
    ],
)
def test_refusals_come_before_anything_is_written(tmp_path, text, arm, message):
    with pytest.raises(InputError, match=message):
        follow(tmp_path, text, score, arms=[arm])
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.yaml"]
