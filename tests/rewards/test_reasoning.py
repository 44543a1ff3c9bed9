"""How the built-in rewards read thinking, answer tags, prefills and notation."""

import json
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablate.config.rewards import ExactReward, FormatReward, MathReward, PatternReward
from ablate.rewards.grader import Grader
from ablate.rewards.marks import Attempt
from ablate.tasks.answers import gold_answer, open_ending
from ablate.tasks.problem import Problem

GRADED = [json.loads(line) for line in Path(__file__).with_name("graded.jsonl").read_text().splitlines()]
ANSWER_LINE = r"Answer: (\d+)"


def grades(reward, gold, *responses, prefill=""):
    with closing(Grader([reward])) as grader:
        (group,) = grader.grade([[Attempt(Problem("?", gold), text, prefill=prefill) for text in responses]])
    assert not any(grade.fault for grade in group)
    return group


def scores(*arguments, **options):
    return [grade.score for grade in grades(*arguments, **options)]


@pytest.fixture(scope="module")
def score():
    with closing(Grader([MathReward()])) as grader:

        def of(gold, response):
            ((grade,),) = grader.grade([[Attempt(Problem("?", gold), response)]])
            return grade.fault or grade.score

        yield of


def test_every_case_gets_its_score(score):
    assert len(GRADED) > 150
    assert [row for row in GRADED if score(row["answer"], row["response"]) != row["right"]] == []


@given(st.integers(2, 9), st.integers(30, 400), st.integers(-1, 1), st.sampled_from(["%s", "1-%s", "(1,%s)", "x=%s"]))
def test_tiny_exact_numbers_are_equal_only_if_they_are(score, base, power, change, form):
    gold, answer = form % f"\\frac{{1}}{{{base}^{{{power}}}}}", form % f"{base}^{{-{power + change}}}"
    assert score(gold, f"\\boxed{{{answer}}}") == (change == 0)


@given(st.sampled_from(GRADED), st.sampled_from([r"\boxed{%s}", "<answer>%s</answer>", "\n#### %s\n", "It is %s."]))
def test_what_is_said_while_thinking_never_changes_the_score(score, row, guess):
    assert score(row["answer"], f"<think>{guess % row['answer']}</think>{row['response']}") == row["right"]


@pytest.mark.parametrize("kind", [MathReward, ExactReward])
def test_require_marked_rewards_only_a_marked_answer_after_the_thinking(kind):
    responses = [r"<think>so \boxed{204}. Wait", "<think>so</think>204", r"<think>so</think>\boxed{204}", "#### 204"]
    lenient, strict = (grades(kind(require_marked=flag), "204", *responses) for flag in (False, True))
    assert [grade.score for grade in lenient] == [1, 1, 1, 1]
    assert [grade.details["grader/rewarded_unmarked"] for grade in lenient] == [1, 1, 0, 0]
    assert [grade.score for grade in strict] == [0, 0, 1, 1]


def test_thinking_that_the_prompt_opened_must_be_closed():
    responses = r"so \boxed{7}", r"so</think>\boxed{7}"
    assert scores(MathReward(require_marked=True), "7", *responses, prefill="<think>\n") == [0, 1]


def test_the_other_rewards_read_after_the_thinking_too():
    guessed, answered = "<think>Answer: 7 #### 7</think>No idea", "<think>Answer: 6</think><answer>7</answer> Answer: 7"
    for reward in (ExactReward(), PatternReward(regex=ANSWER_LINE), FormatReward()):
        assert scores(reward, "7", guessed, answered) == [0, 1], reward
    assert scores(PatternReward(regex=r"^<think>.*</think>(\d+)$"), "7", "<think>6</think>7") == [1]
    assert scores(PatternReward(regex=ANSWER_LINE, require_marked=True), "7", "<think>Answer: 7") == [0]


@pytest.mark.parametrize(
    "reward",
    [
        MathReward(require_marked=True),
        ExactReward(require_marked=True),
        FormatReward(),
        PatternReward(regex=r"boxed\{(\d+)\}"),
        PatternReward(regex=r"^(\d+)\}"),
        FormatReward(regex=r"^\\boxed\{\d+\}"),
    ],
    ids=str,
)
def test_built_in_rewards_see_the_prefill(reward):
    assert scores(reward, "7", "7}, not 8", "7", prefill="\\boxed{") == [1, 0]


@pytest.mark.parametrize(
    ("start", "prefill"),
    [
        ("3 + 4? So ", "\\boxed{"),
        ("3 + 4? ", "$\\boxed{\\frac{"),
        ("3 + 4?\n", "#### "),
        ("Use <answer></answer>. ", "<answer>"),
        ("<|assistant|>", "<think>\n"),
        ("Assistant:\n", "<think>\nOkay, so"),
        ("Put it in \\boxed{}.", ""),
        ("3 + 4? Give the final answer after ####", ""),
        ("Assistant:\n<think>\n\n</think>\n\n", ""),
        ("Begin with <think> and end with a number. 3 + 4?", ""),
    ],
)
def test_a_prefill_is_what_the_end_of_the_prompt_leaves_open(start, prefill):
    assert open_ending(start + prefill) == prefill


def test_a_gold_answer_may_be_tagged_or_follow_thinking():
    assert gold_answer("<think>\\boxed{18}?</think>\n<answer> 19 </answer>") == "19"
