"""`ablate compare`, on tables as people save them."""

import json

import polars as pl
import pytest
from scipy import stats

import ablate
from ablate.analysis.external import external_runs
from ablate.analysis.external.table_file import read_rows
from ablate.records.manifest import Criterion
from support import cli, write, write_rows

SCORES = {"grpo": [0.5, 0.52, 0.545], "dapö": [0.7, 0.73, 0.76]}
ROWS = [{"arm": arm, "seed": seed, "score": x} for arm in SCORES for seed, x in enumerate(SCORES[arm])]
PLAIN = "arm,seed,score\n" + "".join(f"{row['arm']},{row['seed']},{row['score']}\n" for row in ROWS)
GERMAN = PLAIN.replace(",", ";").replace(".", ",")


def compared(path, baseline="grpo", **columns):
    results, notes = external_runs.from_rows(
        read_rows(path, ["arm", "seed", "score"]), external_runs.Columns(**columns)
    )
    return external_runs.judge(results, baseline, Criterion(metric="score"), notes, name="x", question="", command="")


def test_the_command_gives_welchs_interval_and_a_report(tmp_path):
    table = write(tmp_path / "my <runs>.csv", PLAIN.replace("arm,seed,score", "method,rep,acc"))
    columns = ["--arm", "method", "--seed", "rep", "--score", "acc"]
    done = cli("compare", table, "--baseline", "grpo", "--margin", 0.05, *columns, "--json", cwd=tmp_path)
    (found,), expected = (
        json.loads(done.stdout)["comparisons"],
        stats.ttest_ind(*list(SCORES.values())[::-1], equal_var=False),
    )
    assert (found["low"], found["high"], found["p"]) == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )
    assert found["verdict"] == "helps"
    assert "dapö does better than grpo" in (tmp_path / "runs/my _runs_-compared/report.html").read_text()
    done = cli("compare", table, "--baseline", "grpo", "--out", tmp_path / "none")
    assert (done.returncode, "no column 'arm'" in done.stderr, (tmp_path / "none").exists()) == (2, True, False)


@pytest.mark.parametrize(
    "content",
    [
        GERMAN.encode("cp1252"),
        GERMAN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        (
            "sep=;\nOur results, by seed;;\n;;\n" + GERMAN.replace("arm;seed;score", " Arm ;SEED;Score") + ";;\n\n"
        ).encode(),
        "".join('"' + line.replace(";", '","') + '",\n' for line in GERMAN.splitlines()).encode(),
        (PLAIN.replace("grpo,2", "arm,seed,score\n\ngrpo,2.0")).encode(),
        ("arm,seed,score\n" + "".join(f"{r['arm']}, {r['seed']}, {100 * r['score']:.1f} %\n" for r in ROWS)).encode(),
        json.dumps(ROWS, indent=1).encode(),
    ],
)
def test_what_spreadsheets_save_gives_the_same_result(tmp_path, content):
    path = tmp_path / ("a.json" if content.startswith(b"[") else "a.csv")
    path.write_bytes(content)
    (found,), (plain,) = compared(path).comparisons, compared(write(tmp_path / "b.csv", PLAIN)).comparisons
    assert (found.arm, found.n_baseline, found.low) == ("dapö", 3, pytest.approx(plain.low))


def test_jsonl_and_parquet(tmp_path):
    pl.DataFrame(ROWS).write_parquet(tmp_path / "a.parquet")
    files = tmp_path / "a.parquet", write_rows(tmp_path / "a.jsonl", ROWS), write(tmp_path / "a.csv", PLAIN)
    assert len({compared(each).comparisons[0].low for each in files}) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace("0.73", "n/a"), r"a.csv:6: score should be a number, but is 'n/a'"),
        (PLAIN.replace("0.73", "nan"), "a.csv:6: score should be a number"),
        (PLAIN.replace("0.73", ""), "a.csv:6: score should be a number, but is 'empty'"),
        ("Title\n" + PLAIN.replace("grpo,1", "grpo,00"), r"a.csv:4: grpo, seed 0 already appears at .*a.csv:3"),
        (PLAIN.replace("0.73", "0,73"), "a.csv:6: this row has more fields"),
        (GERMAN.replace("0,73", "0.73"), "decimal comma here, and a decimal point at .*a.csv:6"),
        ("arm;seed;score\ngrpo;0;1,234\n", "a.csv:2: '1,234' has an ambiguous separator"),
        ("arm;seed;score\ngrpo;0;980\ngrpo;1;1.200\n", "a.csv:3: '1.200' has an ambiguous separator"),
        (PLAIN + "grpo,Mittel,0.52\n", "a.csv:8: seed is 'Mittel'. If this is a summary row"),
        (PLAIN.replace("0.73", "73%"), "a.csv:6: score mixes percentages and plain numbers"),
        (PLAIN.replace("grpo,1", "GRPO,1"), "a.csv:3: arm is 'GRPO' here and 'grpo' at"),
        (PLAIN.replace("grpo,1", ",1"), "a.csv:3: arm is empty"),
        (PLAIN.replace("score", "acc"), "no column 'score'. Name it with --score. The columns are: arm, seed, acc"),
        (PLAIN.replace("seed", "arm"), "two columns are called 'arm'"),
        (PLAIN.replace("grpo", "gpro"), "--baseline: unknown arm 'grpo'"),
        ("arm,seed,score\n", "no rows"),
        ('{"arm": "grpo", "seed": 0, "score": true}', "a.csv:1: score should be a number"),
    ],
)
def test_a_fault_is_named_with_its_row(tmp_path, text, message):
    with pytest.raises(ablate.InputError, match=message):
        compared(write(tmp_path / "a.csv", text))


@pytest.mark.parametrize(("decimal", "score"), [(",", 1.234), (".", 1234)])
def test_an_option_settles_an_unclear_comma(tmp_path, decimal, score):
    assert compared(write(tmp_path / "a.csv", "arm;seed;score\ngrpo;0;1,234"), decimal=decimal).runs[0].score == score


def test_steps_give_the_last_three_and_columns_that_cross_the_arms_give_cells(tmp_path):
    rows = [
        row
        | {"tokens": 7 * step, "id": f"{size}{row}", "size": size, "step": step, "score": row["score"] * size * step}
        for size in (1, 2)
        for row in ROWS
        for step in (4, 0, 1, 2, 3)
    ]
    findings = compared(write_rows(tmp_path / "a.jsonl", rows))
    assert [(each.cell, each.mean) for each in findings.comparisons] == [
        ({"size": "1"}, pytest.approx(0.73 * 3)),
        ({"size": "2"}, pytest.approx(0.73 * 6)),
    ]
    assert (findings.interactions[0].verdict, findings.traps) == ("differs", [])
    cut = compared(write_rows(tmp_path / "a.jsonl", rows[:-5] + rows[-4:]))
    assert [(each.n, each.provisional) for each in cut.comparisons] == [(3, False), (2, True)]
    shorter = compared(write_rows(tmp_path / "a.jsonl", [x for x in rows if x["arm"] == "grpo" or x["step"] < 4]))
    assert [trap.kind for trap in shorter.traps] == ["unequal_steps"] * 2


def test_a_trainers_log_is_scored_at_the_steps_that_all_runs_share(tmp_path):
    lines = [
        f"{arm},{seed},{step},{step / 200 + seed / 100 if step % every == 0 else ''}"
        for arm, every in (("grpo", 20), ("often", 5))
        for seed in range(3)
        for step in range(121 if seed == 2 and every == 5 else 101)
    ]
    findings = compared(write(tmp_path / "a.csv", "arm,seed,training/global_step,score\n" + "\n".join(lines)))
    (found,) = findings.comparisons
    assert (found.n, found.mean, found.effect, findings.traps) == (3, pytest.approx(0.41), 0, [])


def test_scores_in_percent_beside_shares_are_a_trap(tmp_path):
    traps = compared(write(tmp_path / "a.csv", PLAIN.replace(",0.7", ",70."))).traps
    assert [trap.kind for trap in traps] == ["mixed_scales"]
