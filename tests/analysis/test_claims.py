import json
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from ablate.analysis.agreement import agreements
from ablate.analysis.claims import check_claims
from ablate.analysis.findings import analyse
from ablate.analysis.scoreboard import read_scoreboards
from ablate.analysis.statistics import welch
from ablate.api import report
from ablate.errors import InputError
from ablate.reports.claims import comparisons, guide, overview
from ablate.reports.claims_figure import claims_figures
from ablate.reports.wording import interval, label
from support import TWO_ARMS, cli, made_up, plan_of, store_run, stored_sweep, write

SWEEP = "seeds: 4\nmargin: 0.05\nacross: {kind: [base, aligned]}\n" + TWO_ARMS
NOISE = np.random.RandomState(0).normal(0, 0.005, (2, 2, 4))
SCORES = {"plain": [0.50, 0.52, 0.54, 0.51], "centred": [0.70, 0.73, 0.76, 0.71]}


def claiming(*expectations):
    return SWEEP + f"claims:\n  - title: It holds\n    expect: [{', '.join(expectations)}]\n"


def checked(folder, effects, *expectations, noise=NOISE, overrides=()):
    """`effects` are those for base and for aligned models."""

    def accuracy(variant, seed, step):
        arm, cell = int(variant.arm == "centred"), int(variant.cell["kind"] == "aligned")
        return 0.5 + arm * effects[cell] + noise[arm, cell, seed] if step else 0.1

    (claim,) = made_up(folder, claiming(*expectations), accuracy, *overrides).claims
    return claim


@pytest.mark.parametrize(
    ("effect", "verdicts"),
    [
        (0.2, ["supported", "contradicted", "contradicted"]),
        (-0.2, ["contradicted", "supported", "contradicted"]),
        (0.02, ["no meaningful effect", "no meaningful effect", "supported"]),
        (0.05, ["supported", "contradicted", "undecided"]),  # Not 0, and on neither side of the margin.
    ],
)
def test_each_direction_gets_its_verdict(tmp_path, effect, verdicts):
    asked = [f"{{arm: centred, direction: {each}}}" for each in ("higher", "lower", "same")]
    assert [each.verdict for each in checked(tmp_path, [effect] * 2, *asked).checks] == verdicts


def test_here_and_not_there_is_welchs_test_of_the_difference_between_the_effects(tmp_path):
    asked = "{arm: centred, where: {kind: aligned}, minus: {kind: base}, direction: higher}"
    (check,) = checked(tmp_path, [0.1, 0.3], asked).checks
    expected = stats.ttest_ind(0.2 + NOISE[1, 1] + NOISE[0, 0], NOISE[0, 1] + NOISE[1, 0], equal_var=False)
    assert (check.low, check.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert [(each.cell["kind"], round(each.effect, 1)) for each in check.cells] == [("aligned", 0.3), ("base", 0.1)]
    assert check.verdict == "supported"
    assert checked(tmp_path, [0.3, 0.3], asked).verdict == "no meaningful effect"


def test_a_claim_needs_every_part_and_its_parts_share_a_correction(tmp_path):
    here, there = (f"{{arm: centred, where: {{kind: {kind}}}, direction: higher}}" for kind in ("aligned", "base"))
    assert checked(tmp_path, [-0.2, 0.2], here, there).verdict == "contradicted"
    noise = np.tile([-0.1, 0.1], (2, 2, 2))
    alone, among_others = (checked(tmp_path, [0, 0.22], *asked, noise=noise) for asked in ([here], [here, there]))
    assert 0.025 < alone.checks[0].p < 0.05
    assert (alone.verdict, among_others.checks[0].verdict) == ("supported", "undecided")


@pytest.mark.parametrize(
    ("effects", "direction"), [([-0.1, 0.4], "higher"), ([-0.15, 0.15], "higher"), ([-0.1, 0.1], "same")]
)
def test_a_mean_over_cells_does_not_hide_one_that_goes_the_other_way(tmp_path, effects, direction):
    (check,) = checked(tmp_path, effects, f"{{arm: centred, direction: {direction}}}").checks
    assert (check.verdict, check.reason) == ("contradicted", "It does not hold for kind=base.")
    assert checked(tmp_path, [0.1, 0.4], "{arm: centred, direction: higher}").verdict == "supported"


def test_a_contrary_cell_is_corrected_for_all_the_tests_of_its_claim(tmp_path):
    asked, noise = "{arm: centred, direction: higher}", np.tile([-0.1, 0.1], (2, 2, 2))
    alone, among_others = (checked(tmp_path, [-0.28, 0.28], *[asked] * n, noise=noise) for n in (1, 2))
    assert 0.05 / 6 < alone.checks[0].cells[0].p < 0.05 / 3
    assert (alone.verdict, among_others.verdict) == ("contradicted", "undecided")


def test_a_claim_and_the_guide_show_the_traps_of_the_baseline_and_of_runs_that_ended_early(tmp_path):
    text = claiming("{arm: third, against: centred, direction: higher}").replace(
        "claims", "  third: {tricks: [batch_mean]}\nclaims"
    )
    high = [0.96, 0.97, 0.98, 0.97]
    manifest = stored_sweep(tmp_path, text, dict.fromkeys(("plain", "centred", "third"), high))
    starved = next(run_id for variant, _, run_id in manifest.runs() if variant.arm == "third")
    store_run(tmp_path, starved, {0: {"eval/accuracy": 0.2}, 1: {"eval/accuracy": 0.96}}, status="starved")
    findings = analyse(manifest, tmp_path)
    assert overview(findings.claims).rows == [
        [
            "It holds",
            "no meaningful effect",
            "third vs centred, in eval/accuracy",
            "+0.000",
            "within the margin",
            "ceiling, starved",
        ]
    ]
    assert guide([findings.scoreboard]).rows[1][2] == "kind=base (ceiling, starved)\nkind=aligned (ceiling)"


@pytest.mark.parametrize(
    ("goal", "status", "values", "expected"),
    [
        ("max", "diverged", [0.2], [0.2, 0.2]),
        ("max", "diverged", [0.2, 0.7], [0.7, 0.3]),
        ("max", "starved", [0.2, 0.7], [0, 0.6]),
        ("min", "diverged", [0.7, 0.2], [None, 0.6]),
        ("min", "finished", [0.9, 0.2, 0.3, 0.1, 0.0], [0.1, 0.3]),
    ],
)
def test_neither_drawdown_nor_mean_flatters_a_run_that_ended_early(tmp_path, goal, status, values, expected):
    asked = (f"{{arm: centred, direction: lower, measure: {each}}}" for each in ("drawdown", "mean"))
    manifest = stored_sweep(tmp_path, f"goal: {goal}\n" + claiming(*asked), SCORES)
    store_run(tmp_path, manifest.runs()[0][2], {n: {"eval/accuracy": x} for n, x in enumerate(values)}, status=status)
    _, *measured = analyse(manifest, tmp_path).scoreboard.scores.values()
    assert [scores[0] for scores in measured] == pytest.approx(expected)


def test_what_cannot_be_tested_says_why(tmp_path):
    asked = [
        "{arm: centred, direction: higher, untestable: {lab: Too small.}}",
        "{arm: centred, direction: higher, where: {kind: aligned}}",
        "{arm: centred, direction: higher, untestable: {paper: Too large.}}",
    ]
    claim = checked(tmp_path, [0.2, 0.2], *asked, overrides=["across.kind=base"])
    assert [each.reason for each in claim.checks] == ["Too small.", "These arms were not run with kind=aligned.", ""]
    assert (claim.verdict, claim.checks[2].verdict) == ("not testable in this profile", "supported")


def test_each_measure_of_a_run(tmp_path):
    asked = ["measure: drawdown", "measure: mean", "clipped_words: [But, if]", "metric: policy/entropy"]
    manifest = stored_sweep(tmp_path, claiming(*(f"{{arm: centred, direction: lower, {x}}}" for x in asked)), SCORES)
    curve = {step: {"eval/accuracy": x, "policy/entropy": step} for step, x in enumerate([0.1, 0.6, 0.5, 0.2, 0.8])}
    clipped = {"upper": [[1, " but", 2], [2, "is", 7], [3, "If", 1]], "lower": [[1, " but", 50]]}
    overruns = {name: {"count": 0, "repeating": 0} for name in ("rewarded", "unrewarded")}
    diagnostics = {"clipped": clipped, "probabilities": [1] * 10, "truncated": overruns}
    store_run(tmp_path, manifest.runs()[0][2], curve, diagnostics=diagnostics)
    store_run(tmp_path, manifest.runs()[1][2], curve, status="pending")
    findings = analyse(manifest, tmp_path)
    assert [scores[0] for scores in findings.scoreboard.scores.values()] == pytest.approx([0.5, 0.4, 0.44, 0.3, 3])
    assert {scores[1] for scores in findings.scoreboard.scores.values()} == {None}
    assert findings.claims[0].provisional
    assert [each.expected.margin for each in findings.claims[0].checks] == [0.05, 0.05, None, None]


def test_compare_gives_the_claims_again_from_the_scores_alone(tmp_path):
    text = "controls: [noise]\n" + claiming("{arm: centred, direction: higher}", "{arm: noise, direction: same}")
    sweeps = [stored_sweep(tmp_path, f"name: {name}\n{text}", SCORES | {"noise": SCORES["plain"]}) for name in "ab"]
    claims = [claim for each in sweeps for claim in report(each, tmp_path).summary()["claims"]]
    kept = tmp_path / "kept.jsonl"
    lines = [json.loads(line) for line in (tmp_path / "scores.jsonl").read_text().splitlines()]
    kept.write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(json.dumps(each, sort_keys=True) for each in lines).encode())
    done = cli("compare", kept, "--json", "--out", tmp_path / "new")
    assert json.loads(done.stdout)["claims"] == claims != []
    assert "It holds" in (tmp_path / "new" / "kept-compared" / "claims.html").read_text()
    assert "--margin does not apply" in cli("compare", kept, "--margin", 0.1).stderr


def test_the_scores_of_one_sweep_under_two_profiles_can_be_joined(tmp_path):
    report(stored_sweep(tmp_path, claiming("{arm: centred, direction: higher}"), SCORES), tmp_path)
    line = (tmp_path / "scores.jsonl").read_text()
    boards = read_scoreboards(write(tmp_path / "both.jsonl", line + line.replace('"lab"', '"paper"')))
    assert [row[1] for row in overview([each for board in boards for each in check_claims(board)]).rows] == [
        "lab",
        "paper",
    ]


def two_profiles(folder, effect, scale):
    """The same claim under two profiles, with an effect of 0.2 under the first. Returns the boards and the scores."""
    boards, scores = [], []
    for profile, gain, noise in (("lab", 0.2, NOISE[:, 0]), ("routes", effect, NOISE[:, 1] * scale)):
        scores.append({"plain": list(0.5 + noise[0]), "centred": list(0.5 + gain + noise[1])})
        text = f"profile: {profile}\n" + claiming("{arm: centred, where: {kind: base}, direction: higher}")
        boards.append(analyse(stored_sweep(folder, text, scores[-1]), folder).scoreboard)
    return boards, scores


@pytest.mark.parametrize(
    ("effect", "scale", "verdict"), [(0.2, 1, "same"), (0.05, 1, "differs"), (0.2, 20, "inconclusive")]
)
def test_profiles_agree_by_their_effects_and_not_by_their_verdicts(tmp_path, effect, scale, verdict):
    boards, (lab, routes) = two_profiles(tmp_path, effect, scale)
    (agreement,) = agreements(boards)
    four_arms = welch([(1, routes["centred"]), (-1, routes["plain"]), (-1, lab["centred"]), (1, lab["plain"])])
    assert (agreement.profiles, agreement.verdict) == (("lab", "routes"), verdict)
    assert (agreement.low, agreement.high) == pytest.approx(four_arms.interval)
    assert agreements(boards[:1] * 2) == []


def with_claim(board, **changes):
    (claim,) = board.sweep.claims
    claim = claim.model_copy(update={"expect": [claim.expect[0].model_copy(update=changes)]})
    return board.model_copy(update={"sweep": board.sweep.model_copy(update={"claims": [claim]})})


def test_agreement_uses_the_larger_margin_and_corrects_for_all_its_tests(tmp_path):
    (lab, routes), _ = two_profiles(tmp_path, 0.2, 1)
    assert [(x.margin, x.verdict) for x in agreements([lab, with_claim(routes, margin=0.001)])] == [(0.05, "same")]
    (alone,) = agreements([lab, routes])
    barely_enough = [with_claim(board, margin=max(alone.high, -alone.low)) for board in (lab, routes)]
    others = [with_claim(board, margin=0.0001, where={"kind": "aligned"}) for board in (lab, routes)]
    assert agreements(barely_enough)[0].verdict == "same"
    assert agreements([*barely_enough, *others])[0].verdict == "inconclusive"


def test_only_means_over_the_same_cells_are_compared_and_missing_runs_are_marked(tmp_path):
    text = claiming("{arm: centred, direction: higher}")
    sweeps = [
        (text, SCORES),
        ("profile: routes\n" + text.replace("[base, aligned]", "[base]"), SCORES),
        ("profile: routes\n" + text, SCORES | {"centred": SCORES["centred"][:3]}),
    ]
    folders = [tmp_path / name for name in "abc"]
    for folder in folders:
        folder.mkdir()
    both, base_only, unfinished = (
        analyse(stored_sweep(folder, *sweep), folder).scoreboard for folder, sweep in zip(folders, sweeps, strict=True)
    )
    assert agreements([both, base_only]) == []
    assert [each.provisional for each in agreements([both, unfinished])] == [True]


def test_the_figure_keeps_two_sweeps_with_one_claim_apart(tmp_path):
    boards, _ = two_profiles(tmp_path, -0.4, 0.1)
    first, second = (check_claims(board)[0] for board in boards)
    (picture,) = claims_figures([first, second.model_copy(update={"profile": "lab", "sweep": "b"})], ["eval/accuracy"])
    texts = set(ElementTree.fromstring(picture.svg).itertext())
    assert {"centred vs plain, kind=base", "centred vs plain, kind=base (b)"} <= texts


@pytest.mark.parametrize("seeds", ["4", "{looks: [4, 6]}", "{pilot: 4, max: 8}"])
@pytest.mark.parametrize("finished", [0, 3])
def test_the_scores_of_an_unfinished_sweep_give_its_provisional_verdicts(tmp_path, seeds, finished):
    text = SWEEP.replace("4", seeds) + "  third: {tricks: [batch_mean]}\n"
    findings = report(stored_sweep(tmp_path, text, SCORES | {"third": SCORES["plain"][:finished]}), tmp_path)
    table = comparisons(read_scoreboards(tmp_path / "sweep" / "scores.jsonl"))
    assert [row[-1] for row in table.rows] == list(map(label, findings.comparisons))


def test_a_sweep_without_claims_leaves_a_kept_scores_file_alone_and_its_guide_has_the_sweeps_traps(tmp_path):
    kept = write(tmp_path / "scores.jsonl", "my scores")
    for _ in range(2):
        findings = report(stored_sweep(tmp_path, SWEEP.replace("4", "2"), SCORES), tmp_path)
    assert kept.read_text() == "my scores"
    assert "few_seeds" in guide([findings.scoreboard]).rows[0][2]
    assert "centred vs plain" in cli("compare", tmp_path / "sweep" / "scores.jsonl", "--out", tmp_path / "new").stdout


def test_the_figure_puts_both_profiles_on_one_row_and_gives_a_huge_effect_as_a_number(tmp_path):
    boards, _ = two_profiles(tmp_path, -0.4, 0.1)
    (picture,) = claims_figures([claim for board in boards for claim in check_claims(board)], ["eval/accuracy"] * 2)
    texts = list(ElementTree.fromstring(picture.svg).itertext())
    assert [texts.count(x) for x in ("centred vs plain, kind=base", "lab", "routes", "← -0.400")] == [1, 1, 1, 1]


@pytest.mark.parametrize(
    "text", [SWEEP, SWEEP.replace("4", "{looks: [3, 4]}"), "margin: 0.05\ndesign: {fractional: [group_mean, kl_loss]}"]
)
def test_a_sweep_without_claims_keeps_scores_that_give_its_verdicts_again(tmp_path, text):
    rng = np.random.RandomState(0)

    def accuracy(variant, seed, step):
        return 0.2 * ("tricks.group_mean" in variant.config) + rng.normal(0.5, 0.01)

    findings = report(made_up(tmp_path, text, accuracy).manifest, tmp_path)
    table = comparisons(read_scoreboards(tmp_path / "sweep" / "scores.jsonl"))
    rows = [dict(zip(table.headings, row, strict=True)) for row in table.rows]
    assert [(row["Interval"], row["Verdict"]) for row in rows] == [(interval(x), x.verdict) for x in findings.effects]
    assert "helps" in [row["Verdict"] for row in rows]
    (sweep,) = json.loads(cli("compare", tmp_path / "sweep" / "scores.jsonl", "--json", "--out", tmp_path).stdout)[
        "sweeps"
    ]
    printed = sweep["comparisons"] + sweep["main_effects"]
    for each, reported in zip(printed, findings.effects, strict=True):
        assert {"effect", "low", "p_adjusted", "verdict"} < each.keys()
        assert each == reported.model_dump(include=set(each))
    assert not (tmp_path / "claims.html").exists()


def test_a_sweep_that_drops_its_claims_leaves_the_page(tmp_path):
    for text, count in ((claiming("{arm: centred, direction: higher}"), 1), (SWEEP, 0)):
        report(stored_sweep(tmp_path, text, SCORES), tmp_path)
        assert sum(len(check_claims(each)) for each in read_scoreboards(tmp_path / "scores.jsonl")) == count


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text * 2, "2: the sweep sweep appears twice with the profile lab"),
        (lambda text: text.replace("[0.5, ", "["), "one score for each run"),
        (lambda text: text.replace("[0.5, ", "[NaN, "), "finite"),
        (lambda text: text.replace('"aligned"', '"Aligned"', 1), "compared with 'plain', which is missing"),
        (lambda text: text[:-9], "damaged. Restore it, or remove the line"),
    ],
)
def test_damaged_scores_are_refused(tmp_path, damage, message):
    report(stored_sweep(tmp_path, claiming("{arm: centred, direction: higher}"), SCORES), tmp_path)
    path = tmp_path / "scores.jsonl"
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=message):
        read_scoreboards(path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("arm: centered", "Did you mean 'centred'"),
        ("arm: plain", "compared with itself"),
        ("arm: centred, where: {scale: small}", "unknown key 'scale'"),
        ("arm: centred, where: {kind: alined}", "Did you mean 'aligned'"),
        ("arm: centred, minus: {kind: base}", "also be in `where`, with a different value"),
        ("arm: centred, metric: policy/entropy", "needs a `margin`"),
        ("arm: centred, metric: eval/acuracy, margin: 1", "Did you mean 'eval/accuracy'"),
        ("arm: centred, clipped_words: [if], measure: mean", "`clipped_words` cannot be combined"),
    ],
)
def test_a_claim_that_the_sweep_cannot_answer_is_refused(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        plan_of(tmp_path, claiming(f"{{{fields}, direction: same}}"))
