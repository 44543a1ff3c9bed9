import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product

import psutil
import pytest

from ablate.config.rewards import MathReward
from ablate.rewards.grader import Grader
from ablate.rewards.marks import Attempt
from ablate.rewards.worker import MEMORY_LIMIT
from ablate.tasks.answers import gold_answer, last_box
from ablate.tasks.problem import Problem
from support import public_data


def outcome(grader, gold, response, task=None):
    ((grade,),) = grader.grade([[Attempt(Problem("?", gold, task), response)]])
    assert not (grade.fault and grade.score)
    return grade.fault or grade.score


def process_of(grader):
    (judge,) = grader._processes.values()
    return judge._process


@pytest.fixture(scope="module")
def grade():
    with closing(Grader()) as grader:
        yield lambda gold, response: outcome(grader, gold, response)


def rows_of(name):
    return [json.loads(line) for line in public_data(name).read_text().split("\n") if line]


@pytest.mark.parametrize(
    ("gold", "response"),
    [
        ("840", r"So it is \boxed{840}. The final answer: $\boxed{840}$"),
        (r"\frac{9}{7}", r"\dfrac{9}{7}"),
        ("73", "**73**"),
        ("73", "Of the 80, that leaves **73** apples."),
        ("25", "025"),
        ("25", r"\boxed{025}"),
        ("025", "The answer is 25."),
        ("27", "27.0"),
        ("42", "6 times 7\n#### 42\n" + "Then 7 more words, and 9 more. " * 13),
        ("1,234", "That makes 1234 in all"),
        ("1005", "That makes 1,005."),
        ("0.05", "It is 0.05"),
        ("-3", "So x = -3."),
        ("5", "#### Step 2\nWe get 5."),
        ("5", r"First \boxed{4}. No: \boxed{5}. Or \boxed{6"),
        ("Yes", r"\boxed{\text{Yes}}"),
        ("Yes", "Yes."),
        ("42", "#### 42 " + "Then 7 more words, and 9 more. " * 13),
        ("42", "#### 42. I checked it in 2 ways."),
        ("18", "#### 2. Solve\nThe answer is 18."),
        ("18", "#### **Step 2**\nThe answer is 18."),
        ("1,000", r"\boxed{1{,}000}"),
        ("123", "80 + 43 = 123"),
        ("123", r"\boxed{80 + 43 = 123}"),
        ("0.5", "It is 1/2"),
        ("1024", r"\boxed{2^{10}}"),
        ("Paris", "#### Paris"),
        ("12000", r"\boxed{12\,000}"),
        ("5", "#### 5\n#### Verification\nIt holds for 7."),
        ("0.5", r"\boxed{\frac{1}{2}}"),
        ("4.5e33", r"\boxed{4.5\times10^{33}}"),
        ("1e-5", "It is 0.00001"),
        (r"2.88\times10^{-19}", r"\boxed{2.88e-19}"),
        (r"\frac{1}{3000}", r"\boxed{0.00033333}"),
        ("2e - 1", r"\boxed{-1+2e}"),
        ("2e-1", r"\boxed{2e - 1}"),
        ("0", r"\boxed{0.0}"),
        (r"\{1, 2\}", r"\boxed{\{2, 1\}}"),
    ],
)
def test_ordinary_answers_are_found(grade, gold, response):
    assert grade(gold, response) == 1


@pytest.mark.parametrize(
    ("gold", "response"),
    [
        ("840", r"840 is close, but \boxed{841}"),
        ("4", r"First \boxed{4}. No: \boxed{5}."),
        ("42", "#### 41\nthough it could be 42"),
        ("7", r"\dfrac{9}{7}"),
        ("3", "So x = -3."),
        ("0.5", "It is 0.05"),
        ("Yes", r"\boxed{No}"),
        ("123", "80 + 43 ="),
        ("123", "What is 80 + 43?"),
        ("123", r"\boxed{80 + 43}"),
        ("24", r"$6 \times 4$"),
        ("123", r"\boxed{x=80+43}"),
        ("123", r"\boxed{{80}+43}"),
        ("2", "#### 2. Solve\nThe answer is 18."),
        ("24", "She sold 48/2"),
        (r"2.88\times10^{-19}", r"\boxed{5\times10^{-19}}"),
        ("0.0000001", r"\boxed{0.0000003}"),
        ("0.0000001", r"\boxed{0}"),
        ("0", r"\boxed{0.0000001}"),
        ("4.5e33", r"\boxed{4.6e33}"),
        ("100000000000000000001", r"\boxed{100000000000000000000}"),
        ("24", r"\boxed{48/2}"),
        ("24", r"\boxed{\frac{48}{2}}"),
        ("123", r"\boxed{80\,+\,43}"),
        ("0", ""),
        ("0", r"\boxed{}"),
        ("0", "No idea\0 \N{SNOWMAN}"),
    ],
)
def test_wrong_answers_are_wrong(grade, gold, response):
    assert grade(gold, response) == 0


@pytest.mark.parametrize(
    ("response", "right"),
    [
        (" 123\n\nQuestion", True),
        ("80 + 43 = 123.", True),
        ("80 + 43 =", False),
        ("123 or 124", False),
        ("-123", False),
        ("123.5", False),
        ("", False),
    ],
)
def test_arithmetic_takes_the_last_number_and_works_nothing_out(response, right):
    assert outcome(Grader(), "123", response, "arithmetic") == right


def test_it_grades_off_the_main_thread(grade):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(grade, "2", r"\boxed{\sqrt{4}}").result() == 1


def test_generated_and_other_problems_can_share_a_batch():
    groups = [[Attempt(Problem("?", "3", task), r"\boxed{3}, not 4")] for task in (None, "arithmetic", None)]
    with closing(Grader()) as grader:
        assert [each.score for (each,) in grader.grade(groups)] == [1, 0, 1]


@pytest.mark.parametrize(
    ("text", "gold"), [("So $\\boxed 9$.", "9"), ("a\n#### Route 66", "Route 66"), ("#### 4\n#### Notes\nNone.", "4")]
)
def test_gold_answers(text, gold):
    assert gold_answer(text) == gold


def test_a_tower_of_powers_is_bounded_told_apart_and_survived():
    with closing(Grader([MathReward(seconds=0.5)])) as grader:
        assert outcome(grader, "1", r"\boxed{9^{9^{9^{9}}}}") == "timeout"
        assert outcome(grader, "1", "1") == 1
        assert psutil.Process(process_of(grader).pid).rlimit(psutil.RLIMIT_DATA) == (MEMORY_LIMIT, MEMORY_LIMIT)
        process_of(grader).kill()
        process_of(grader).wait()
        assert outcome(grader, "1", "1") == 1


def test_the_format_is_reported_apart_from_accuracy():
    texts = ["It is 4", r"\boxed{5}", "#### 4", "#### Step 2"]
    with closing(Grader()) as grader:
        (grades,) = grader.grade([[Attempt(Problem("?", "4"), text) for text in texts]])
    assert [(each.score, each.details["grader/formatted"]) for each in grades] == [(1, 0), (0, 1), (1, 1), (0, 0)]


def test_it_tells_yes_from_no_in_deepmath(grade):
    opposite = {"yes": "No", "no": "Yes", "true": "False", "false": "True"}
    golds = [row["ground_truth"] for row in rows_of("deepmath_sample.jsonl") if row["ground_truth"].lower() in opposite]
    assert len(golds) > 800
    for gold, form in product(
        set(golds), (r"So \boxed{%s}.", r"\boxed{\text{%s}}", r"$\boxed{\textbf{%s}}$", "#### %s")
    ):
        rights = [grade(gold, form % word) for word in (gold, gold.lower(), gold.upper())]
        assert (rights, grade(gold, form % opposite[gold.lower()])) == ([1, 1, 1], 0), (gold, form)


@pytest.mark.parametrize(("gold", "given"), [("No", "on"), ("Yes", "sey"), ("east", "seat"), ("Yes", "Yes or No")])
def test_a_word_is_not_a_product_of_its_letters(grade, gold, given):
    assert grade(gold, f"\\boxed{{{given}}}") == 0


def test_every_gold_answer_of_the_benchmarks_matches_itself(grade):
    golds = [str(row["ground_truth"]) for row in rows_of("math_benchmarks.jsonl")]
    assert len(golds) == 560
    assert [gold for gold in golds if grade(gold_answer(gold), f"So \\boxed{{{gold}}}.") != 1] == []


def test_it_agrees_with_the_published_gsm8k_labels(grade):
    agreed = [
        (grade(row["ground_truth"].rpartition("A: ")[2], entry["solution"]) == 1) == entry["is_correct"]
        for row in rows_of("gsm8k_model_solutions.jsonl")
        for entry in row.values()
        if isinstance(entry, dict)
    ]
    assert len(agreed) == 1200
    assert sum(agreed) >= 0.995 * 1200


@pytest.mark.parametrize(
    ("text", "expected"),
    [(r"\boxed{\frac{1}{2}} x", r"\frac{1}{2}"), (r"\boxed {\}}", r"\}"), (r"\boxed{1} \boxed{2", "1"), ("1", None)],
)
def test_last_box(text, expected):
    assert last_box(text) == expected
