"""`ablate compare` and `ablate.compare` on logs."""

import json
import math
import shlex
from pathlib import Path

import pytest
from made_up_logs import SCORE, console, json_lines, series_of, verl_rows, wandb_chart
from scipy import stats

from ablate.comparing import compare
from ablate.errors import InputError
from ablate.trainer_logs import digests
from ablate.trainer_logs.arms import seed_labels
from support import TWO_ARMS, cli, made_up, write

ARMS = {"grpo": "logs/grpo-*", "dapo": "logs/dapo-*"}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the figures takes most of the time."""
    monkeypatch.setattr("ablate.comparing.write_report", lambda *_: None)


def save(planned=None, **arms):
    """An arm that is not given has three ordinary runs."""
    arms = {"grpo": runs(), "dapo": runs(gain=0.5)} | arms
    for arm, arm_runs in arms.items():
        for seed, rows in enumerate(arm_runs):
            write(Path(f"logs/{arm}-seed{seed}.log"), console(rows, planned))
    return arms


def runs(count=3, **options):
    return [verl_rows(seed, **options) for seed in range(count)]


def score_at(rows, *steps):
    return sum(series_of(rows)[SCORE][step] for step in steps) / len(steps)


def compared(arms=ARMS, **options):
    result = compare(arms, score=SCORE, **options)
    return result.comparisons.row(0, named=True), result.traps["kind"].to_list(), result


def test_the_command_gives_a_verdict_with_curves_mechanisms_and_equal_tokens():
    arms = save(dapo=runs(gain=0.5, length=400))
    done = cli("compare", *(f"{arm}={glob}" for arm, glob in ARMS.items()), "--score", SCORE, "--json", cwd=Path.cwd())
    report = json.loads(done.stdout)
    (found,) = report["comparisons"]
    scores = [[score_at(rows, 80, 90, 100) for rows in arms[arm]] for arm in ("dapo", "grpo")]
    assert [run["score"] for run in report["runs"]] == pytest.approx(scores[1] + scores[0])
    assert (found["arm"], found["baseline"], found["verdict"]) == ("dapo", "grpo", "helps")
    assert found["p"] == pytest.approx(stats.ttest_ind(*scores, equal_var=False).pvalue)
    # dapo's steps 30, 40 and 50 cost as much as grpo's 60, 80 and 100.
    halfway = sum(
        score_at(a, 30, 40, 50) - score_at(b, 60, 80, 100) for a, b in zip(arms["dapo"], arms["grpo"], strict=True)
    )
    equal = found["equal_tokens"]
    assert (equal["ratio"], equal["tokens"], equal["effect"]) == pytest.approx((2, 100 * 64 * 200, halfway / 3))
    mechanisms = {each["metric"]: each["verdict"] for each in report["mechanisms"]}
    assert (mechanisms["policy/entropy"], list(mechanisms)) == ("lower", ["policy/entropy", "response/length"])
    assert [trap["kind"] for trap in report["traps"]] == ["unequal_tokens"]
    page = Path("runs/grpo-dapo-compared/report.html").read_text()
    assert all(text in page for text in ("Entropy (nats", "Response length", "either bound", "By tokens", "By time"))


def test_the_function_records_a_command_that_gives_the_same_report():
    save()
    result = compare(ARMS | {"dapo": sorted(Path("logs").glob("dapo*"))}, score=SCORE, baseline="DAPO", paired=True)
    report = json.loads(result.report.with_suffix(".json").read_text())
    assert (report["comparisons"][0]["baseline"], result.runs["seed"].to_list()) == ("dapo", [0, 1, 2] * 2)
    result.report.with_suffix(".json").unlink()
    cli(*shlex.split(report["command"])[1:], cwd=Path.cwd())
    assert json.loads(result.report.with_suffix(".json").read_text()) == report


def test_a_run_has_the_score_that_it_would_have_in_a_sweep(tmp_path, no_report):
    def accuracy(arm, seed, step):
        return step / 10 + (seed * step % 3) / 50 + (arm == "centred") / 20

    sweep = made_up(tmp_path, "seeds: 3\n" + TWO_ARMS, lambda variant, *more: accuracy(variant.arm, *more))
    for run in sweep.runs:
        rows = [(step, {SCORE: accuracy(run.variant.arm, run.seed, step)}) for step in range(5)]
        write(Path(f"logs/{run.variant.arm}-{run.seed}.jsonl"), json_lines(rows))
    found, *_ = compared({"plain": "logs/plain*", "centred": "logs/centred*"})
    keys = ("mean", "effect", "low", "high", "p")
    assert [found[key] for key in keys] == [getattr(sweep.comparisons[0], key) for key in keys]


def test_the_score_may_have_our_name(no_report):
    save()
    ours, theirs = (compare(ARMS, score=name).runs["score"] for name in ("reward/raw", "critic/score/mean"))
    assert ours.to_list() == theirs.to_list()


def test_several_processes_read_the_same_and_pass_on_errors(monkeypatch, no_report):
    save()
    alone = compared()[2].curves
    monkeypatch.setattr(digests, "SECONDS_BEFORE_PROCESSES", 0)
    assert compared()[2].curves.equals(alone)
    write(Path("logs/dapo-notes.txt"), "Remember to plot these.\n")
    with pytest.raises(InputError, match=r"dapo-notes\.txt: this is an unknown kind of log"):
        compared()


def test_one_export_can_hold_every_arm(no_report):
    arms = save()
    export = {f"{arm} - {seed}": rows for arm in arms for seed, rows in enumerate(arms[arm])}
    write(Path("export.csv"), wandb_chart(export, SCORE))
    result = compare("export.csv", {"grpo": "grpo*", "dapo": "dapo*"}, score=SCORE)
    assert result.runs["score"].to_list() == compared()[2].runs["score"].to_list()
    for globs, message in [(("grpo*", "*"), "grpo - 0 is in both a and b"), (("grpo*", "x"), "b=x matches no run in")]:
        with pytest.raises(InputError, match=message):
            compare("export.csv", dict(zip("ab", globs, strict=True)), score=SCORE)
    with pytest.raises(InputError, match=r"export\.csv is in both a and b\. If it holds both"):
        compared({"a": "export.csv", "b": "export.csv"})


def test_an_unfinished_run_is_left_out_by_name(no_report):
    save(100, dapo=[*runs(gain=0.5), verl_rows(3, gain=0.6, steps=45), [], verl_rows(5, steps=0)])
    found, traps, result = compared()
    assert (found["n"], found["provisional"], traps) == (3, True, [])
    notes = " ".join(result._findings.manifest.notes)
    assert all(f"dapo-seed{seed}.log" in notes for seed in (3, 4, 5))


def test_an_arm_that_is_still_training_moves_the_comparison_to_its_step(no_report):
    arms = save(100, dapo=runs(gain=0.5, steps=64))
    found, traps, _ = compared()
    assert found["mean_baseline"] == pytest.approx(sum(score_at(rows, 40, 50, 60) for rows in arms["grpo"]) / 3)
    assert traps == ["unfinished_runs"]
    save(dapo=arms["dapo"])  # Without a planned number of steps, the arm may be meant to be shorter.
    assert "--until 60" in compared()[2].traps.filter(kind="unequal_steps")["message"][0]
    assert compared(until=60)[:2] == (found, [])


@pytest.mark.parametrize("last", [{SCORE: 0.01}, {SCORE: math.nan}, {"actor/grad_norm": math.nan}])
def test_runs_that_broke_down_and_stopped_count_against_their_arm(no_report, last):
    save(100, dapo=[verl_rows(0, gain=0.5), *([*verl_rows(seed, gain=0.5, steps=59), (60, last)] for seed in (1, 2))])
    found, traps, result = compared()
    assert result.runs["status"].to_list()[3:] == ["finished", "diverged", "diverged"]
    assert (found["n"], found["mean_baseline"]) == (3, pytest.approx(0.56, abs=0.01))
    assert found["effect"] < -0.1
    assert "unfinished_runs" not in traps


@pytest.mark.parametrize(
    ("kinds", "dapo"),
    [
        ([], runs(gain=0.5)),
        (["identical_runs"], [verl_rows(0, gain=0.5)] * 2 + [verl_rows(2, gain=0.5)]),
        (["same_as_baseline"], runs()),
        (["uncounted_tokens"], [[(n, x | {"train/num_gen_batches": 3}) for n, x in rows] for rows in runs(gain=0.5)]),
    ],
)
def test_traps_for_runs_that_are_not_what_they_seem(no_report, kinds, dapo):
    save(dapo=dapo)
    assert compared()[1] == kinds


def test_runs_that_stay_at_zero_are_not_taken_for_copies(no_report):
    save(dapo=[[(step, {SCORE: 0.0}) for step in range(0, 101, 10)]] * 3)
    assert compared()[1] == []


def test_runs_of_one_arm_that_were_scored_at_different_steps_are_a_trap(no_report):
    save(**{arm: [[(step, {SCORE: step / 1000 + len(arm)})] for step in (50, 100, 101)] for arm in ("grpo", "other")})
    assert compared({"grpo": "logs/grpo*", "other": "logs/other*"})[1] == ["unequal_steps"] * 2


def test_two_logs_of_one_seed_and_a_loss_that_should_rise_are_traps(no_report):
    save()
    write(Path("logs/dapo-seed1-again.log"), console(verl_rows(7, gain=0.5)))
    assert compared()[1] == ["repeated_seed"]
    for seed, path in enumerate(Path("logs").iterdir()):
        write(path, json_lines([(1, {"eval_loss": 1 + seed / 100})]))
    assert "wrong_goal" in compare(ARMS, score="eval_loss").traps["kind"]
    assert "wrong_goal" not in compare(ARMS, score="eval_loss", goal="min").traps["kind"]


def test_trl_is_compared_by_its_tokens_with_prompts():
    for arm, tokens in (("grpo", 100), ("dapo", 200)):
        for seed in range(3):
            rows = [{"step": n, "num_tokens": n * tokens, "eval_reward": n / 10 + seed / tokens} for n in range(1, 9)]
            Path(f"logs/{arm}-{seed}").mkdir()
            write(Path(f"logs/{arm}-{seed}/trainer_state.json"), json.dumps({"log_history": rows}))
    result = compare(ARMS, score="eval_reward")
    equal = result.comparisons["equal_tokens"][0]
    assert (equal["with_prompts"], equal["tokens"], equal["effect"]) == (True, 800, pytest.approx(-0.305))
    assert "2 times the tokens (prompts included)" in result.report.read_text()


def test_text_from_logs_stays_text():
    name, score = "=1+1<img src=x onerror=alert(1)>", "<script>alert(2)</script> $x^$"
    for seed in range(6):
        rows = [(step, {score: step + seed**2 / 10}) for step in range(4)]
        write(Path(f"logs/{'ab'[seed % 2]}{name}{seed}.jsonl"), json_lines(rows) + "cut off")
    page = compare({"<b>a</b>": "logs/a*", "b": "logs/b*"}, score=score).report.read_text()
    assert [text for text in ("<img src=x", "<script>alert", "<b>a") if text in page] == []
    assert "&lt;img src=x" in page


@pytest.mark.parametrize(
    ("arms", "options", "message"),
    [
        (ARMS, {"score": None}, f"--score. The likely scores are:\n  {SCORE}\n  critic/score/mean\n"),
        (ARMS, {"score": "val-core/gsm8k/acc"}, f"no log of grpo has a value for .* Did you mean '{SCORE}'"),
        (ARMS, {"baseline": "gpro"}, "--baseline: unknown arm 'gpro'. Did you mean 'grpo'"),
        (ARMS | {"dapo": "logs/dpao-*"}, {}, r"dapo=logs/dpao-\* matches no file or folder in /"),
        (ARMS | {"dapo": "logs/*"}, {}, "logs/grpo-seed0.log is in both grpo and dapo"),
        (ARMS | {"dapo": "latest.log"}, {}, "grpo-seed2.log, which is also latest.log, is in both"),
        (ARMS | {"dapo": "logs"}, {}, r"grpo-seed0.log \(in grpo\) is inside logs \(in dapo\)"),
        (ARMS | {"GRPO": "x"}, {}, "'grpo' and 'GRPO' are nearly the same name"),
        (ARMS | {"dapo": []}, {}, "'dapo' needs both a name and a glob"),
        (ARMS, {"cell": "size"}, "--cell applies to a table of scores"),
        (ARMS, {"mlflow": "x"}, "pass either logs"),
        (["logs/grpo-*"], {}, "pass a file, or arms such as"),
    ],
)
def test_bad_input_is_refused_by_name(arms, options, message):
    save()
    Path("latest.log").symlink_to("logs/grpo-seed2.log")
    with pytest.raises(InputError, match=message):
        compare(arms, **{"score": SCORE} | options)
    assert not Path("runs").exists()


def test_a_glob_that_the_shell_expanded_is_explained():
    done = cli("compare", "logs/a.log", "logs/b.log", cwd=Path.cwd())
    assert (done.returncode, "logs/b.log belongs to no arm" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["lr3/seed_07/a.log", "lr3/Seed=11/b.log"], ["7", "11"]),
        (["logs/qwen3-10.log", "logs/qwen3-11.log"], ["10", "11"]),
        (["data-seed0/run1", "data-seed0/run2"], ["1", "2"]),
        (["a.log", "a-2.log"], ["a.log", "a-2.log"]),
    ],
)
def test_seeds_come_from_the_names(names, labels):
    assert seed_labels(names) == labels
