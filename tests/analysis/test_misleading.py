"""Tables that once got a misleading answer, and answers from very few runs."""

import json
from pathlib import Path

import numpy as np
import pytest
from made_up_sweeps import follow
from scipy import stats

from ablate.analysis.claims import check_claims
from ablate.analysis.external import external_runs
from ablate.analysis.external.table_file import read_rows
from ablate.analysis.power import PowerModel, seed_range
from ablate.analysis.scoreboard import read_scoreboards
from ablate.analysis.statistics import rate_bound, welch
from ablate.records.manifest import Criterion
from ablate.reports.answers import answers
from support import TWO_ARMS, cli, write

CASES = Path(__file__).parent / "cases"
BASE = [0.47, 0.53, 0.5, 0.48, 0.52, 0.51, 0.49, 0.5]


def compared(path, spread=None, **criterion):
    results, notes = external_runs.from_rows(read_rows(path, ["arm", "seed", "score"]), external_runs.Columns())
    criterion = Criterion(metric="score", **criterion)
    return external_runs.judge(results, "base", criterion, notes, spread, name="x", question="", command="")


def table(folder, **arms):
    """Each run is a score, or a curve with a score every ten steps."""
    rows = [
        f"{arm},{seed},{10 * step},{score}"
        for arm, runs in arms.items()
        for seed, run in enumerate(runs)
        for step, score in (enumerate(run) if isinstance(run, list) else [(1, run)])
    ]
    return write(folder / "a.csv", "\n".join(["arm,seed,step,score", *rows]))


def kinds(findings):
    return [trap.kind for trap in findings.traps]


def test_two_seeds_that_agree_by_chance_get_the_pooled_error():
    (comparison,) = compared(CASES / "unequal_seeds.csv").comparisons
    assert comparison.verdict == "inconclusive"
    assert comparison.p >= stats.ttest_ind([0.519, 0.521], BASE).pvalue


def test_runs_that_fell_and_were_stopped_are_carried_forward():
    findings = compared(CASES / "stopped_runs.csv", margin=0.05)
    (comparison,) = findings.comparisons
    assert (comparison.verdict, comparison.n, comparison.collapses, kinds(findings)) == (
        "inconclusive",
        5,
        2,
        ["collapse"],
    )
    assert comparison.effect == pytest.approx((0.6 + 0.605 + 0.61 + 2 * 0.01) / 5 - 0.53)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_arm_whose_runs_were_all_stopped_is_scored_to_the_end(tmp_path, sign):
    def curves(values, count):
        return [[0.5 + sign * (x - 0.5) + seed / 100 for x in values] for seed in range(count)]

    path = table(tmp_path, base=curves([0.2, 0.3, 0.4, 0.5, 0.6, 0.7], 3), trick=curves([0.2, 0.6, 0.05], 4))
    findings = compared(path, goal="max" if sign > 0 else "min")
    assert (findings.comparisons[0].verdict, kinds(findings)) == ("hurts", ["collapse"])
    assert findings.comparisons[0].effect == pytest.approx(-0.55 * sign + 0.005)


def test_a_run_that_was_stopped_while_behind_is_a_trap_and_one_that_kept_up_is_not(tmp_path):
    good = [[0.2, 0.3 + n / 100, 0.4 + n / 100, 0.5, 0.6 + n / 100] for n in range(3)]
    behind, level = (compared(table(tmp_path, base=good, trick=[*good, [0.2, 0.25, last]])) for last in (0.26, 0.41))
    assert (kinds(behind), kinds(level), behind.comparisons[0].provisional) == (["stopped_runs"], [], True)


def test_scores_in_two_groups_are_a_trap(tmp_path):
    findings = compared(CASES / "outliers.csv", margin=0.05)
    assert (kinds(findings), findings.comparisons[0].collapses) == (["outliers"], 2)
    for trick in ([0.6, 0.61, 0.02], [0.6, 0.02, 0.03, 0.01, 0.02]):
        assert kinds(compared(table(tmp_path, base=BASE[:3], trick=trick))) == ["outliers"]
    both = [0.6, 0.61, 0.62, 0.6, 0.02]
    assert kinds(compared(table(tmp_path, base=both, trick=both[::-1]))) == ["outliers"] * 2


@pytest.mark.parametrize("seeds", [3, 5, 8])
def test_normal_scores_are_seldom_outliers(tmp_path, seeds):
    draws = np.random.default_rng(0).normal(size=(100, 2, seeds))
    assert sum("outliers" in kinds(compared(table(tmp_path, base=a, trick=b))) for a, b in draws) <= 3


def test_direction_and_size_are_apart():
    findings = compared(CASES / "small_but_real.csv", margin=0.05)
    (comparison,), (answer,) = findings.comparisons, answers(findings)
    assert (comparison.verdict, comparison.direction, comparison.size) == ("equivalent", "better", "within the margin")
    assert answer.sentence.startswith("trick does better than base, but by less than the margin")
    assert compared(CASES / "small_but_real.csv", margin=0.01).comparisons[0].size == "beyond the margin"


def test_claims_are_mixed_where_cells_disagree_and_the_test_against_the_margin_is_corrected():
    claims = [claim for board in read_scoreboards(CASES / "claims.jsonl") for claim in check_claims(board)]
    assert [claim.verdict for claim in claims] == ["mixed", "mixed", "no meaningful effect", "undecided"]
    assert (claims[2].checks[0].direction, claims[2].checks[0].size) == ("lower", "within the margin")


def test_the_bound_on_the_collapse_rate():
    assert (rate_bound(0, 3), rate_bound(3, 3), rate_bound(0, 0)) == (pytest.approx(1 - 0.05 ** (1 / 3)), 1, None)
    assert rate_bound(2, 5) == pytest.approx(stats.binomtest(2, 5, alternative="less").proportion_ci().high)


def test_the_range_of_seeds_usually_holds_the_true_number():
    truth, rng, held = PowerModel(1, 2, 1).seeds_to_decide(1, 4), np.random.default_rng(0), []
    for arm, baseline in rng.normal(size=(150, 2, 3)):
        estimate = welch([(1, arm + 1), (-1, baseline)])
        low, high = seed_range(PowerModel(estimate.error / (2 / 3) ** 0.5, 2, 1), estimate, 4)
        held.append(low <= truth <= (high or np.inf))
    assert 0.6 < np.mean(held) < 0.95


@pytest.mark.parametrize("sign", [1, -1])
def test_the_one_sided_bound_can_rule_out_a_gain_where_the_verdict_is_inconclusive(tmp_path, sign):
    trick = [0.5 + sign * x for x in (-0.06, -0.03, 0)]
    findings = compared(table(tmp_path, base=BASE[:3], trick=trick), margin=0.05, goal="max" if sign > 0 else "min")
    (comparison,) = findings.comparisons
    test = stats.ttest_ind(sign * np.array(trick), sign * np.array(BASE[:3]), equal_var=False, alternative="less")
    assert (comparison.verdict, comparison.gain_below_margin) == ("inconclusive", True)
    assert comparison.at_most == pytest.approx(test.confidence_interval().high)
    assert "but it gains less than the margin" in answers(findings)[0].sentence


def test_one_seed_is_tested_with_the_variance_of_the_baseline_and_says_so(tmp_path):
    text = "seeds: 1\nbaseline_seeds: 8\n" + TWO_ARMS
    in_a_sweep, batches = follow(tmp_path, text, lambda tricks, seed: 0.6 if tricks else BASE[seed])
    assert batches == [9]
    for findings in (in_a_sweep, compared(table(tmp_path, base=BASE, trick=[0.6]))):
        (comparison,) = findings.comparisons
        assert (comparison.verdict, comparison.n, comparison.n_baseline, findings.traps) == ("helps", 1, 8, [])
        assert comparison.p == pytest.approx(stats.ttest_ind([0.6], BASE).pvalue)
        assert ", assuming that the arm varies over seeds as much as" in answers(findings)[0].sentence.split(". ")[0]


def test_single_runs_are_tested_with_a_stated_spread_and_say_so(tmp_path):
    in_a_sweep, _ = follow(
        tmp_path, "seeds: 1\nspread: 0.02\n" + TWO_ARMS, lambda tricks, seed: 0.5 + 0.1 * len(tricks)
    )
    path = table(tmp_path, base=[0.5], trick=[0.6])
    done = cli("compare", path, "--baseline", "base", "--spread", 0.02, "--json", cwd=tmp_path)
    for comparison in (in_a_sweep.summary()["comparisons"][0], json.loads(done.stdout)["comparisons"][0]):
        assert (comparison["verdict"], comparison["low"]) == ("helps", pytest.approx(0.1 - 1.959964 * 0.02 * 2**0.5))
    assert (
        "does better than plain, assuming a standard deviation over seeds of 0.02." in answers(in_a_sweep)[0].sentence
    )
    assert compared(path).comparisons[0].p is None
    assert "--spread: should be" in cli("compare", path, "--baseline", "base", "--spread", 0, cwd=tmp_path).stderr


def test_a_stated_spread_never_replaces_or_undercuts_a_measured_one(tmp_path):
    several, single = (table(tmp_path / name, base=BASE, trick=x) for name, x in (("a", [0.5, 0.6, 0.7]), ("b", [0.6])))
    assert compared(several, 0.001).comparisons == compared(several).comparisons
    assert compared(single, 0.001).comparisons[0].assumption == "a standard deviation over seeds of 0.02"


def test_neither_a_lucky_run_nor_an_uptick_in_a_small_loss_is_a_collapse(tmp_path):
    lucky = compared(table(tmp_path, base=[0.1, 0.11, 0.09, 0.1], trick=[0.1, 0.11, 0.1, 0.09, 0.6]))
    assert (kinds(lucky), lucky.comparisons[0].collapses) == (["outliers"], 0)
    losses = [[2, 0.5, 0.2, 0.3, 0.1 + seed / 100, 0.1] for seed in range(3)]
    (comparison,) = compared(table(tmp_path, base=losses, trick=[*losses, [2, 0.5, 0.2, 0.27]]), goal="min").comparisons
    assert (comparison.effect, comparison.provisional) == (0, True)


def test_claims_over_cells_and_main_effects_use_a_stated_spread_and_name_it(tmp_path):
    text = "seeds: 1\nspread: 0.01\nacross: {kind: all}\ndesign: {factorial: [group_mean, no_clip]}\n"
    text += "claims: [{title: It helps, expect: [{arm: group_mean, direction: higher}]}]"
    findings, _ = follow(tmp_path, text, lambda tricks, seed: 0.5 + 0.2 * ("group_mean" in tricks))
    assert (findings.claims[0].verdict, findings.main_effects[0].verdict) == ("supported", "helps")
    page = (tmp_path / "sweep" / "report.html").read_text()
    assert "supported, assuming a standard deviation" in page
    assert "kind=base helps, assuming a standard deviation" in page


@pytest.mark.parametrize(("mlflow_status", "status"), [("RUNNING", "pending"), ("KILLED", "diverged")])
def test_a_dip_is_a_collapse_only_if_the_mlflow_run_has_stopped(tmp_path, monkeypatch, mlflow_status, status):
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    from ablate.comparing import compare

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    experiment = client.create_experiment("mine", str(tmp_path))
    for seed, arm in enumerate(["base", "base", "trick", "trick", "trick"]):
        run_id = client.create_run(experiment, seed, {"arm": arm, "seed": str(seed)}).info.run_id
        curve = [0.2, 0.5, 0.1] if seed == 4 else [0.2, 0.5, 0.55, 0.6, 0.6 + seed / 100]
        client.log_batch(run_id, [Metric("score", score, 0, step) for step, score in enumerate(curve)])
        client.update_run(run_id, mlflow_status if seed == 4 else "FINISHED")
    result = compare(mlflow="mine", baseline="base", out=tmp_path)
    assert result.runs["status"].to_list() == ["finished"] * 4 + [status]


def test_a_typing_error_in_one_rows_arm_is_a_trap(tmp_path):
    def traps(name, seed):
        rows = [f"{arm},{n},{BASE[n]}" for arm in ("base", "clip_28") for n in range(3)]
        return kinds(compared(write(tmp_path / "a.csv", "\n".join(["arm,seed,score", *rows, f"{name},{seed},0.5"]))))

    assert (traps("cilp_28", 3), traps("cilp_28", 0), traps("clip_24", 3)) == (["misspelt_arm"], [], [])
