"""The plan's power, the pilot, and seeds that are added by hand."""

import json
import re

import made_up_sweeps
import pytest
from scipy import stats
from simulation import design, simulate

from ablate.planning.design_costs import design_costs
from ablate.planning.power import Spreads
from support import TWO_ARMS, cli, plan_of, write


def follow(folder, text, score, **options):
    return made_up_sweeps.follow(folder, text + TWO_ARMS, lambda tricks, seed: score(bool(tricks), seed), **options)


def test_the_plan_gives_the_power_from_a_stated_spread_or_from_cached_runs(tmp_path):
    def power(more=""):
        sweep = write(tmp_path / "plan.yaml", f"{more}seeds: 6\nmargin: 0.05\n{TWO_ARMS}")
        return json.loads(cli("plan", sweep, "--json", "--out", tmp_path).stdout)["power"]

    assert power() is None
    follow(tmp_path, "seeds: 3\n", lambda trick, seed: 0.3 + 0.4 * trick + 0.02 * seed)
    cached, stated = power(), power("spread: 0.04\n")
    # (2.228 + 0.879) x 0.02 x sqrt(2 / 6), from a table of t with 10 degrees of freedom.
    assert (cached["spread"], cached["detectable_effect"]) == pytest.approx((0.02, 0.0359), abs=1e-4)
    assert stated["detectable_effect"] == pytest.approx(2 * cached["detectable_effect"])
    assert stated["chance_with_no_effect"] < 0.5 < 0.9 < cached["chance_with_no_effect"]
    printed = cli("plan", tmp_path / "plan.yaml", "--out", tmp_path).stdout
    assert ("80% power to detect an effect of 0.0718" in printed, printed.count("recommended")) == (True, 1)


@pytest.mark.parametrize(("spread", "count"), [(0.005, 3), (0.03, 9), (0.2, 12)])
def test_a_pilot_fixes_the_count_once_from_the_spread_alone(tmp_path, spread, count):
    text = "margin: 0.05\nseeds: {pilot: 3, max: 12}\n"
    for effect in (0, 0.3):
        (folder := tmp_path / str(effect)).mkdir()

        def score(trick, seed, effect=effect):
            return 0.2 + effect * trick + (spread * seed if seed < 3 else 0.03 * seed**2)  # Later seeds must not count.

        findings, batches = follow(folder, text, score)
        assert (findings.comparisons[0].n, sum(batches), batches[0]) == (count, 2 * count, 6)
        plain = stats.ttest_ind(*([score(trick, n) for n in range(count)] for trick in (1, 0)), equal_var=False)
        assert findings.comparisons[0].high - effect == pytest.approx(
            1.15 * (plain.confidence_interval().high - effect)
        )
        again, batches = follow(folder, text, score)
        assert (again.comparisons, batches) == (findings.comparisons, [])
        assert "seeds_added" not in [trap.kind for trap in again.traps]


def test_seeds_added_after_a_report_are_named_for_as_long_as_its_runs_are_used(tmp_path):
    def flagged(seeds):
        findings, _ = follow(tmp_path, "", lambda trick, seed: 0.5 + seed / 100, seeds=seeds)
        return sum(trap.kind == "seeds_added" for trap in findings.traps)

    assert [flagged(seeds) for seeds in (3, 3, 5, 5, 6, [20, 21, 22])] == [0, 0, 1, 1, 2, 0]


def test_a_criterion_that_is_edited_after_a_report_is_named(tmp_path):
    def flagged(text):
        findings, _ = follow(tmp_path, text, lambda trick, seed: 0.5 + seed / 100)
        return [trap.message for trap in findings.traps if trap.kind == "post_hoc"]

    assert flagged("margin: 0.01\n") == flagged("margin: 0.01\n") == []
    (message,) = flagged("margin: 0.05\n")
    assert "margin was chosen after the runs" in message
    assert flagged("margin: 0.05\n") == [message]


def test_the_plan_prices_each_design_and_recommends_one(tmp_path):
    def options(arms):
        plan = plan_of(tmp_path, f"margin: 0.05\nspread: 0.022\n{arms}")
        return {option.design: vars(option) for option in design_costs(plan, Spreads(), 2.0).options}

    seven = options(design("", 7))
    assert [name for name in seven if seven[name]["recommended"]] == ["fractional"]
    assert (seven["fixed seeds"]["runs"], seven["fixed seeds"]["hours"]) == (64, 128)
    assert seven["branch"]["runs"] < seven["looks"]["runs"] < 64
    for name in ("fixed seeds", "looks", "shared baseline"):  # The advice must hold when it is followed.
        keys = re.sub(r", (?=[a-z])", "\n", seven[name]["setting"])
        outcome = simulate(design(f"margin: {0.05 / 0.022}\n{keys}", 7), sweeps=100)
        assert outcome.conclusive > 0.8
        assert outcome.runs == pytest.approx(seven[name]["runs"], rel=0.2)
    assert options("arms: {a: {}, b: {kind: aligned}}").keys() == {"fixed seeds", "looks", "shared baseline"}
    factorial = options("design: {factorial: [clip_higher, token_level_loss]}")
    assert (factorial.keys(), factorial["fixed seeds"]["runs"] % 4) == ({"fixed seeds", "fractional", "branch"}, 0)
    assert options(design("controls: [noise]", kind="ladder")).keys() == {"fixed seeds", "looks", "branch"}
    assert "fractional" not in options("design: {scan: {train.lr: [1e-4, 2e-4, 3e-4]}}")
