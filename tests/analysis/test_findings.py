import pytest

from ablate.analysis.curves import band
from ablate.analysis.findings import analyse
from ablate.analysis.runs import carried_forward
from ablate.errors import InputError
from ablate.records.manifest import Criterion
from ablate.reports import wording
from support import TWO_ARMS, store_run, stored_sweep

SWEEP = "seeds: 3\nmargin: 0.05\n" + TWO_ARMS
SCORES = {"plain": [0.50, 0.52, 0.54], "centred": [0.70, 0.73, 0.76]}


def accuracies(*values, **others):
    return {step: {"eval/accuracy": value, **others} for step, value in enumerate(values)}


def with_last_run(folder, metrics, text=SWEEP, **options):
    """The findings when the last run, `centred` at seed 2, is this one."""
    manifest = stored_sweep(folder, text, SCORES)
    store_run(folder, manifest.runs()[-1][2], metrics, **options)
    return analyse(manifest, folder)


def test_a_comparison(tmp_path):
    findings = analyse(stored_sweep(tmp_path, SWEEP, SCORES), tmp_path)
    (comparison,) = findings.comparisons
    assert (comparison.arm, comparison.baseline, comparison.n, comparison.n_baseline) == ("centred", "plain", 3, 3)
    assert (comparison.effect, comparison.low, comparison.high) == pytest.approx((0.21, 0.14868, 0.27132), abs=1e-4)
    assert (comparison.verdict, comparison.provisional, findings.traps) == ("helps", False, [])
    curve = band(findings.runs[::2], "eval/accuracy")
    assert (curve.x[4], curve.mean[4] - curve.half_width[4]) == pytest.approx((4, 0.47032), abs=1e-5)


def test_the_baseline_may_be_any_arm_and_each_cell_has_its_own(tmp_path):
    manifest = stored_sweep(tmp_path, "baseline: centred\nacross: {kind: [base, aligned]}\n" + SWEEP, SCORES)
    for run_id in manifest.variants[-1].run_ids:
        store_run(tmp_path, run_id, accuracies(*[0.1] * 5))
    found = [(each.cell["kind"], each.arm, each.verdict) for each in analyse(manifest, tmp_path).comparisons]
    assert found == [("base", "plain", "hurts"), ("aligned", "plain", "helps")]


@pytest.mark.parametrize(("declared", "score"), [("", 0.4), ("score_last: 1\n", 0.5), ("score_last: 9\n", 0.525)])
def test_a_score_is_the_mean_of_the_last_evaluations_and_never_the_best_or_the_initial(tmp_path, declared, score):
    run = with_last_run(tmp_path, accuracies(0.1, 0.9, 0.3, 0.4, 0.5), declared + SWEEP).runs[-1]
    assert (run.initial, run.score) == pytest.approx((0.1, score))


@pytest.mark.parametrize(
    ("status", "goal", "series", "expected"),
    [
        ("starved", "max", {0: 0.2, 10: 0.6, 14: 0.7}, [0.2, 0.6, 0.7, 0.7]),
        ("diverged", "max", {0: 0.2, 10: 0.6}, [0.2, 0.6, 0.2, 0.2]),
        ("diverged", "max", {0: 0.2, 10: 0.1}, [0.2, 0.1, 0.1, 0.1]),
        ("diverged", "min", {0: 0.2, 10: 0.1}, [0.2, 0.1, 0.2, 0.2]),
        ("diverged", "max", {}, []),
        ("failed", "max", {0: 0.2}, [0.2]),
    ],
)
def test_what_a_run_that_ended_early_carries_forward(status, goal, series, expected):
    assert list(carried_forward(series, [0, 10, 20, 30], status, goal).values()) == expected


def test_a_diverged_run_counts_and_the_effect_without_it_is_given(tmp_path):
    (comparison,) = with_last_run(tmp_path, accuracies(0.2, 0.9), status="diverged").comparisons
    assert (comparison.n, comparison.collapse_rate, comparison.collapse_rate_baseline) == (3, 1 / 3, 0)
    assert (comparison.effect, comparison.effect_without_collapsed) == pytest.approx((1.63 / 3 - 0.52, 0.195))
    assert "Without those runs the effect is +0.195" in " ".join(wording.caveats(comparison, Criterion(margin=0.05)))


@pytest.mark.parametrize("status", ["failed", "pending"])
@pytest.mark.parametrize(("declared", "n_baseline", "effect"), [("", 3, 0.195), ("paired: true\n", 2, 0.205)])
def test_an_unfinished_run_is_left_out_and_makes_the_verdict_provisional(
    tmp_path, status, declared, n_baseline, effect
):
    (comparison,) = with_last_run(tmp_path, accuracies(0.2, 0.9), declared + SWEEP, status=status).comparisons
    assert (comparison.n, comparison.n_baseline, comparison.provisional) == (2, n_baseline, True)
    assert comparison.effect == pytest.approx(effect)


def test_a_run_that_ended_without_the_metric_makes_the_verdict_provisional(tmp_path):
    (comparison,) = with_last_run(
        tmp_path, accuracies(0.2, 0.2), "metric: clip/upper\n" + SWEEP, status="starved"
    ).comparisons
    assert (comparison.n, comparison.provisional) == (2, True)


def test_a_step_at_which_the_metric_has_no_value_is_left_out_of_the_score(tmp_path):
    metrics = accuracies(*[0.2] * 5) | {2: {"clip/upper": 0.1}, 3: {"clip/upper": 0.3}}
    assert with_last_run(tmp_path, metrics, "metric: clip/upper\n" + SWEEP).runs[-1].score == 0.2


def test_an_interval_that_passes_the_margin_under_an_equivalent_verdict_is_explained(tmp_path):
    scores = {"plain": [0.475, 0.50, 0.525], "centred": [0.476, 0.501, 0.526]}
    (comparison,) = analyse(stored_sweep(tmp_path, SWEEP, scores), tmp_path).comparisons
    assert (comparison.high > 0.05, comparison.verdict) == (True, "equivalent")
    assert "extends past the margin" in wording.caveats(comparison, Criterion(margin=0.05))[0]


def test_an_interval_that_leaves_out_zero_under_an_inconclusive_verdict_is_explained(tmp_path):
    scores = {"plain": [0.50, 0.52, 0.54], "centred": [0.55, 0.57, 0.59], "third": [0.4, 0.5, 0.6]}
    comparison, _ = analyse(stored_sweep(tmp_path, SWEEP + "  third: {train.lr: 1}", scores), tmp_path).comparisons
    assert (comparison.low > 0, comparison.verdict) == (True, "inconclusive")
    assert "unadjusted interval excludes 0" in wording.caveats(comparison, Criterion(margin=0.05))[0]
    assert comparison.seeds_needed > 3


def test_curves_go_by_tokens_and_hours_and_long_ones_are_averaged(tmp_path):
    steps = {
        n: {"eval/accuracy": 0.5, "policy/entropy": n, "tokens/total": 7 * n, "time/step": 36} for n in range(1, 121)
    }
    run = with_last_run(tmp_path, steps).runs[-1]
    ends = [band([run], "policy/entropy", axis).x[[0, -1]].tolist() for axis in ("steps", "tokens", "hours")]
    assert ends == [[2.5, 118.5], [17.5, 829.5], pytest.approx([0.025, 1.185])]
    assert band([run], "policy/entropy").mean[:2].tolist() == [2.5, 6.5]


def test_each_benchmark_has_its_own_scores_and_effect(tmp_path):
    manifest = stored_sweep(tmp_path, SWEEP, SCORES)
    for variant, seed, run_id in manifest.runs():
        gain = 0.1 * (variant.arm == "centred") + seed / 100
        store_run(tmp_path, run_id, accuracies(*[0.5] * 5, **{"eval/aime/accuracy": gain, "eval/aime/pass@4": 0.9}))
    found = {(each["arm"], each["set"]): each for each in analyse(manifest, tmp_path).benchmarks}
    own = found["centred", "aime"]
    assert (own["accuracy"], own["effect"], own["k"], own["pass_at_k"]) == pytest.approx((0.11, 0.1, 4, 0.9))
    assert (found["centred", None]["effect"], found["plain", "aime"]["effect"]) == (0, None)


def test_a_running_runs_last_line_may_be_cut_off_but_damage_and_newer_formats_are_named(tmp_path):
    manifest = stored_sweep(tmp_path, SWEEP, SCORES, status="pending")
    metrics = tmp_path / "store" / manifest.runs()[0][2] / "metrics.jsonl"
    whole = metrics.read_text()
    metrics.write_text(whole + '{"format_version": 1, "st')
    assert len(analyse(manifest, tmp_path).runs[0].metrics.steps) == 5
    for line, message in (("oops\n", r"metrics\.jsonl:6: .* damaged"), ('{"format_version": 2}\n', "Upgrade ablate")):
        metrics.write_text(whole + line)
        with pytest.raises(InputError, match=message):
            analyse(manifest, tmp_path)
