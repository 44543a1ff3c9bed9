"""One set of rules for users' files, whatever the format or the command."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablate.analysis.external.external_runs import Columns, from_rows
from ablate.analysis.external.table_file import read_rows
from ablate.errors import InputError
from ablate.spec.yaml_nodes import load_argument
from ablate.tables.numbers import decimal_mark, parse_number
from support import ONE_ARM, cli, plan_of, read_problems, setup_of, sums, write, write_parquet, write_rows

SAME = "def compute_score(solution_str, ground_truth): return solution_str == ground_truth"


def setup_for(folder, source, *overrides):
    return setup_of(plan_of(folder, f"base: {{data.train: {source}}}\n{ONE_ARM}", *overrides))


def results(folder, text):
    return from_rows(read_rows(write(folder / "r.csv", text), ["arm", "seed", "score"]), Columns())


@pytest.mark.parametrize("answer", ["42", "1.5", "27.0", "-0", "1e-05"])
def test_a_csv_answer_is_text_as_in_jsonl(tmp_path, answer):
    row = {"question": "7", "answer": answer, "solution": "3"}
    (from_csv,) = read_problems(write(tmp_path / "a.csv", f"question,answer,solution\n7,{answer},3\n"))
    (from_json,) = read_problems(write_rows(tmp_path / "a.jsonl", [row]))
    assert (from_csv, from_csv.truth, from_csv.row) == (from_json, answer, row)


def test_grade_scores_csv_and_jsonl_alike(tmp_path):
    write(tmp_path / "r.py", SAME), write(tmp_path / "a.csv", "response,answer\n42,42\n")
    write_rows(tmp_path / "a.jsonl", [{"response": "42", "answer": "42"}])
    (output,) = {cli("grade", name, "--reward", "r.py", "--json", cwd=tmp_path).stdout for name in ("a.csv", "a.jsonl")}
    assert '"mean": 1.0' in output


def test_rows_that_reach_a_reward_with_other_types_have_another_id(tmp_path):
    write(tmp_path / "r.py", SAME)
    write(tmp_path / "a.csv", "question,answer,level\n" + "".join(f"q{n},a,{n}\n" for n in range(9)))
    write_rows(tmp_path / "a.jsonl", [{"question": f"q{n}", "answer": "a", "level": str(n)} for n in range(9)])
    for rewards, count in ((f"rewards={tmp_path / 'r.py'}", 2), ("rewards=exact", 1)):
        assert len({setup_for(tmp_path, name, rewards).job(0).run_id for name in ("a.csv", "a.jsonl")}) == count


USES = [
    {"where": {"size": {"min": 2}}},
    {"where": {"size": "1200"}},
    {"pick": "hardest", "count": 1, "difficulty": "size"},
]


@pytest.mark.parametrize("use", USES, ids=str)
@pytest.mark.parametrize(
    ("other", "decimal", "is_large"),
    [("1.5", None, True), ("1,5", None, False), ("1", ".", True), ("Level 1", None, None)],
)
def test_a_comma_needs_its_column_or_decimal_to_settle_it(tmp_path, use, other, decimal, is_large):
    file = write(
        tmp_path / "a.csv",
        f'question,answer,size\na,1,"1,200"\nb,1,"{other}"\nc,1,{1200 if is_large is False else 0}\n',
    )
    if is_large is None:
        with pytest.raises(
            InputError, match=r"a\.csv:2: '1,200' has an ambiguous separator\. Set the source's `decimal`"
        ):
            read_problems(file, **use)
    else:
        assert [each.question for each in read_problems(file, decimal=decimal, **use)] == ["a" if is_large else "c"]


def test_an_answer_in_a_semicolon_file_follows_the_same_rule(tmp_path):
    file = write(tmp_path / "a.csv", "question;answer\na;1,200\nb;7\n")
    with pytest.raises(InputError, match=r"a\.csv:2: '1,200' has an ambiguous separator"):
        read_problems(file)
    with pytest.raises(InputError, match="ambiguous"):
        read_problems(write(tmp_path / "b.csv", "question;answer\na;1.200\nb;980\n"))
    with pytest.raises(InputError, match="ambiguous"):
        read_problems(write(tmp_path / "c.csv", "question;answer\na;12,5%\n"))
    assert [read_problems(file, decimal=mark)[0].answer for mark in ".,"] == ["1,200", "1.200"]
    assert read_problems(write(file, "question;answer\na;1,200\nb;7.5\n"))[0].answer == "1,200"
    assert [x.answer for x in read_problems(write(file, "question;answer\na;0,5\nb;1.200\n"), decimal=",")] == [
        "0.5",
        "1200",
    ]


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([".,", ",.", ", ", ".'", ",\u202f"]))
def test_numbers_survive_any_locale(cents, marks):
    texts = [f"{n / 100:,.2f}".translate(str.maketrans(".,", marks)) for n in cents]
    mark = decimal_mark(texts, str, "x", "")
    assert [parse_number(text, mark) for text in texts] == [n / 100 for n in cents]


@pytest.mark.parametrize("text", ["1 2", "1,2,3", "nan", "1e999", "", "--1", "0x10", "1_0"])
def test_what_is_no_number_is_never_read_as_one(text):
    assert [parse_number(text, mark) for mark in ".,"] == [None, None]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("images", ["x.png"]),
        ("Image", {"path": "x.png"}),
        ("image_2", "x.png"),
        ("video_url", "x"),
        ("decoded_image", "x"),
    ],
)
@pytest.mark.parametrize("save", [write_rows, write_parquet])
def test_media_is_refused_in_every_row_that_is_used_and_no_other(tmp_path, column, value, save):
    rows = [row | {"kind": "text", "level": 1, column: None} for row in sums(1200)]
    name = save(
        tmp_path / f"a.{'jsonl' if save is write_rows else 'parquet'}",
        [*rows, sums(1, 1200)[0] | {"kind": "picture", "level": 2, column: value}],
    )
    with pytest.raises(InputError, match=r"1201: this row has an image.*text only"):
        setup_for(tmp_path, name)
    for selection in ("where: {kind: text}", "pick: easiest, count: 50, difficulty: level"):
        assert setup_for(tmp_path, f"{{path: {name}, {selection}}}").dataset.train


@pytest.mark.parametrize(
    "empty",
    [
        "",
        " ",
        "[]",
        "[ ]",
        "None",
        "null",
        "NULL",
        "NaN",
        "N/A",
        "{}",
        "<NA>",
        "[nan]",
        "b''",
        "['']",
        "{'path': None}",
        "\\N",
    ],
)
def test_an_empty_cell_is_no_image_however_it_is_spelled(tmp_path, empty):
    write(tmp_path / "a.csv", "question,answer,images\n" + "".join(f"q{n},1,{empty}\n" for n in range(9)))
    assert len(setup_for(tmp_path, "a.csv").dataset.train) == 8


def test_a_struct_of_nulls_or_a_nan_is_no_image_and_a_late_field_is_found(tmp_path):
    rows = [row | {"image": {"bytes": None, "path": None}, "audio": float("nan"), "meta": {}} for row in sums(1100)]
    write_rows(tmp_path / "a.jsonl", [*rows, *(row | {"meta": {"use": "yes"}} for row in sums(9, 2000))])
    assert setup_for(tmp_path, "a.jsonl").dataset.train
    assert len(setup_for(tmp_path, "{path: a.jsonl, where: {meta.use: 'yes'}}").dataset.train) == 8


@pytest.mark.parametrize(
    "latex", [r"\boxed{}", r"\frac{1}{2}", r"2 \times 3", r"\text{m}", r"\right)", r"a \neq b", r"\theta"]
)
def test_a_backslash_that_quoting_ate_is_named(tmp_path, latex):
    with pytest.raises(InputError, match="use single quotes, or double the backslash"):
        load_argument("data.template", f'"{{question}} {latex}"')
    assert load_argument("data.template", f"'{latex}'").value == latex
    for column in ("question", "answer"):
        file = write_rows(tmp_path / f"{column}.jsonl", [*sums(8), {"question": "q", "answer": "1"} | {column: "HERE"}])
        write(file, file.read_text().replace("HERE", latex))
        assert f"Warning: {file}:9 has a control character" in " ".join(setup_for(tmp_path, file).dataset.notes)


def test_ordinary_escapes_are_left_alone_and_an_unknown_one_gets_the_same_advice():
    assert load_argument("k", r'"a\nnext\ttab \\boxed{}"').value == "a\nnext\ttab \\boxed{}"
    with pytest.raises(InputError, match="use single quotes"):
        load_argument("k", r'"\d+"')


def test_grade_warns_of_a_lost_backslash_and_a_summary_row(tmp_path):
    file = write(
        tmp_path / "a.jsonl", '{"response": "1", "answer": "\\frac{1}{2}"}\n{"response": "Total", "answer": "7"}'
    )
    warnings = cli("grade", file).stderr
    assert "a.jsonl:1 has a control character" in warnings
    assert "a.jsonl:2 has a label such as Total" in warnings


@pytest.mark.parametrize(
    "label", ["Total", "MEAN", "Grand Total", "Average:", "Mean (n=3)", "Summe", "grpo Total", "Mean of all"]
)
def test_a_summary_row_is_refused_or_named(tmp_path, label):
    file = write_rows(tmp_path / "a.jsonl", [*sums(8), {"question": label, "answer": "36"}])
    assert f"Warning: {file}:9 has a label" in " ".join(setup_for(tmp_path, file).dataset.notes)
    table = "arm,seed,score\na,1,0.1\na,2,0.2\nb,1,0.3\nb,2,0.4\n"
    with pytest.raises(InputError, match=r"r\.csv:6: .*If this is a summary row"):
        results(tmp_path, f"{table}{label},6,0.25\n")
    assert "r.csv:6: arm is" in results(tmp_path, f"{table}{label},1,0.2\n{label},2,0.3\n")[1][0]


@pytest.mark.parametrize("other", ["messages", "question", "input"])
def test_one_instruction_in_prompt_names_the_column_with_the_questions(tmp_path, other):
    def cell(text):
        return [{"role": "user", "content": text}] if other == "messages" else text

    write_rows(
        tmp_path / "a.jsonl", [{"prompt": "Solve.", other: cell(x["question"]), "answer": "1"} for x in sums(30)]
    )
    with pytest.raises(InputError, match=f"29 of 30 rows repeat .* 'prompt', but differ in the column '{other}'"):
        setup_for(tmp_path, "a.jsonl")
    assert len(setup_for(tmp_path, f"{{path: a.jsonl, question: {other}}}").dataset.train) == 24


def test_plain_repeats_are_only_removed(tmp_path):
    write_rows(tmp_path / "a.jsonl", [row | {"prompt": row["question"], "id": n} for n in range(4) for row in sums(10)])
    assert "removed 30 of 40 rows" in setup_for(tmp_path, "a.jsonl").dataset.notes[0]


@pytest.mark.parametrize(
    "key",
    [
        "train.steps",
        "train.epochs",
        "rollout.prompts",
        "rollout.group_size",
        "rollout.max_tokens",
        "eval.samples",
        "train.ranks",
    ],
)
def test_a_count_past_its_limit_is_refused(tmp_path, key):
    with pytest.raises(InputError, match=f"{key}: should be less than or equal to"):
        plan_of(tmp_path, ONE_ARM, f"{key}=1000000000")


def test_where_on_labels_needs_no_decimal_separator(tmp_path):
    file = write(tmp_path / "a.csv", 'question,answer,n\na,1,1\nb,1,"1,2"\nc,1,2.5\n')
    assert [each.question for each in read_problems(file, where={"n": "1"})] == ["a"]


def test_a_row_that_looks_like_a_header_does_not_displace_the_real_one(tmp_path):
    file = write(tmp_path / "a.csv", "prompt,tests\nIs the|question|answer|right,t2\n")
    assert read_problems(file, graded=False)[0].row["tests"] == "t2"
    with pytest.raises(InputError, match=r"no question column among \['q', 'a'\]"):
        read_problems(write(file, "q,a\nCompute ||x|| + 1,t2\n"))


def test_a_statistic_among_named_seeds_is_refused(tmp_path):
    with pytest.raises(InputError, match="seed is 'SEM'"):
        results(tmp_path, "arm,seed,score\na,s0,1\na,s1,2\na,SEM,0.5\n")
