import json
from itertools import product
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablate.config import RunConfig
from ablate.errors import InputError
from ablate.tasks import puzzle
from ablate.tasks.dataset import load_dataset
from ablate.tasks.problem import Problem
from support import public_data, read_problems, sums, write, write_rows

CLEAN = '{"question": "Café?", "answer": "It is so.\\n#### 1,200"}\n{"question": "b\u2028c", "answer": 0.00001}\n'


def dataset(problems=None, **data):
    return load_dataset(
        RunConfig.model_validate({"model": {"path": "x"}, "data": data, "eval": {"problems": problems}})
    )


def questions(problems):
    return {problem.question for problem in problems}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\n \n").strip().encode(),
        CLEAN.replace("question", "Problem").replace("answer", "ground_truth").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "a.jsonl").write_bytes(content)
    assert read_problems(tmp_path / "a.jsonl") == [Problem("Café?", "1,200"), Problem("b\u2028c", "0.00001")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "a"', "not JSON"),
        ("[1]", "should be a JSON object"),
        ('{"question": "a"}', "column 'answer' must hold text"),
        ('{"question": "a", "answer": null}', "column 'answer' must hold text"),
        ('{"question": "a", "answer": NaN}', "column 'answer' must hold text"),
        ('{"question": " ", "answer": "1"}', "column 'question' must hold text"),
        ('{"question": "a", "answer": "so ####"}', "final answer that is empty"),
        ('{"question": "\\ud800", "answer": "1"}', "surrogate"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, line, message):
    with pytest.raises(InputError, match=f"a.jsonl:3: .*{message}"):
        read_problems(write(tmp_path / "a.jsonl", CLEAN + line))


def test_columns_can_be_named(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"question": "no", "text": "yes", "gold": "1"}])
    assert read_problems(path, question="text", answer="gold") == [Problem("yes", "1")]
    with pytest.raises(InputError, match="Did you mean 'gold'"):
        read_problems(path, question="text", answer="golt")


def test_gsm8k_answers_are_the_values_after_the_hashes():
    problems = read_problems(public_data("gsm8k_train.jsonl"))
    assert (len(problems), problems[0].answer) == (7473, "72")
    assert all(problem.answer.replace(",", "").lstrip("-").isdigit() for problem in problems)


def test_repeats_are_reported_and_removed_before_splitting(tmp_path):
    rows = sums(20) * 32 + [{"question": " 3  + 1 ?", "answer": "4"}]
    loaded = dataset(train={"path": str(write_rows(tmp_path / "a.jsonl", rows))})
    assert (len(loaded.train), len(loaded.eval["held_out"])) == (16, 4)
    assert not questions(loaded.train) & questions(loaded.eval["held_out"])
    assert "removed 621 of 641 rows" in loaded.notes[0]


def test_an_evaluation_file_with_more_copies_than_samples_gets_a_warning(tmp_path):
    def loaded(copies):
        return dataset(
            train={"task": "puzzle"}, eval=[{"path": str(write_rows(tmp_path / "a.jsonl", sums(5) * copies))}]
        )

    assert "a has 32 copies of each problem, but eval.samples is 4" in loaded(32).notes[-1]
    assert "Warning" not in loaded(4).notes[-1]
    assert loaded(32).digests == loaded(1).digests


def test_whatever_is_in_an_evaluation_or_validation_file_is_never_trained_on(tmp_path):
    def file(name, start):
        return {"path": str(write_rows(tmp_path / f"{name}.jsonl", sums(10, start)))}

    loaded = dataset(3, train=file("train", 0), validation=file("validation", 4), eval=[file("test", 8)])
    assert questions(loaded.train) == {row["question"] for row in sums(4)}
    assert questions(loaded.validation) < {row["question"] for row in sums(4, 4)}
    assert len(loaded.eval["test"]) == 3
    assert "data.train: removed 6 problems" in loaded.notes[-1]
    with pytest.raises(InputError, match="no problems are left"):
        dataset(train=file("train", 0), eval=[file("train", 0)])


@pytest.mark.parametrize(("task", "size"), [("puzzle", 4), ("puzzle", 5), ("puzzle", 6), ("arithmetic", 2)])
def test_a_generated_task_has_disjoint_parts(task, size):
    loaded = dataset(train={"task": task, "size": size}, validation={"task": task, "size": size})
    (evaluated,) = loaded.eval.values()
    assert 190 < len(loaded.validation) <= len(evaluated) <= 256
    assert len(set().union(*map(questions, loaded.parts()))) == sum(map(len, loaded.parts()))


def test_the_sums_are_right():
    for problem in dataset(train={"task": "arithmetic", "size": 3}).train.sample(200):
        assert sum(map(json.loads, problem.question[len("What is ") : -1].split("+"))) == int(problem.answer)


@pytest.mark.parametrize(
    ("response", "solved"),
    [
        ("12 + 2 14 - 4 10 - 5 5 - 5 0", True),
        ("12 + 2 14 - 4 10 - 5 5 + 5 10 ; 12 + 2 14 - 4 10 - 5 5 - 5 0", True),
        ("12 + 2 14 - 4 10 - 5 5 - 5 0 ; 12", False),
        ("12 + 2 14 - 4 10 - 5 5 + 5 10", False),
        ("12 + 2 14 - 4 10 - 5 5 + 5 0", False),
        ("12 + 2 15 - 4 10 - 5 5 - 5 0", False),
        ("12 - 2 10 - 5 5 - 5 0", False),
        ("12 - 4 8 + 2 10 - 5 5 - 5 0", False),
        ("12 + 2 14 ? 4 10 - 5 5 - 5 0", False),
        ("0", False),
        ("", False),
    ],
)
def test_the_puzzles_reward_recomputes_the_last_attempt(response, solved):
    assert puzzle.is_solved(Problem("12 2 4 5 5 ?", "0", "puzzle"), response) is solved


@given(st.integers(0, 10_000), st.integers(3, 8))
def test_every_puzzle_can_be_solved_in_the_labs_vocabulary(seed, size):
    problem = puzzle.draw(Random(seed), size)
    first, *rest = puzzle.numbers_of(problem)

    def attempt(signs):
        words = [str(first)]
        for sign, number in zip(signs, rest, strict=True):
            words += [sign, str(number), str(int(words[-1]) + int(f"{sign}{number}"))]
        return words

    attempts = map(attempt, product("+-", repeat=size - 1))
    assert any(set(words) <= set(puzzle.WORDS) and puzzle.is_solved(problem, " ".join(words)) for words in attempts)
