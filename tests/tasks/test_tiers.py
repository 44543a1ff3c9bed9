from collections import Counter
from random import Random
from statistics import fmean

import pytest

from ablate.config.sources import RowRange
from ablate.errors import InputError
from support import ONE_ARM, plan_of, public_data, read_problems, setup_of, sums, write_rows

LEVELS = [row | {"level": f"Level {n % 4}", "set": "a/b" if n % 2 else "c"} for n, row in enumerate(sums(8000))]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("tiers") / "a.jsonl", LEVELS)


def levels(path, **source):
    return Counter(int(each.row["level"][-1]) for each in read_problems(path, **source))


def test_the_easiest_and_the_hardest(file):
    assert levels(file, count=2500, pick="easiest", difficulty="level") == {0: 2000, 1: 500}
    assert levels(file, count=2500, pick="hardest", difficulty="level") == {3: 2000, 2: 500}


def test_a_draw_in_proportion_to_difficulty(file):
    drawn = levels(file, count=600, pick="proportional", difficulty="level")
    assert [drawn[level] for level in range(4)] == pytest.approx([0, 100, 200, 300], abs=35)
    assert (drawn[0], drawn.total()) == (0, 600)


@pytest.mark.parametrize("pick", ["easiest", "proportional"])
def test_the_order_of_the_rows_does_not_matter(file, tmp_path, pick):
    shuffled = write_rows(tmp_path / "a.jsonl", Random(0).sample(LEVELS, len(LEVELS)))
    one, other = (set(read_problems(path, count=50, pick=pick, difficulty="level")) for path in (file, shuffled))
    assert one == other


def test_where(file):
    assert levels(file, where={"level": ["1", "2"], "Set": "c"}) == {2: 2000}
    assert levels(file, where={"level": RowRange(min=2)}) == {2: 2000, 3: 2000}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"where": {"set": "d"}}, "no rows in a match the `where` filter"),
        ({"where": {"set": RowRange(max=1)}}, "a.jsonl:1: column 'set' must hold a number"),
        ({"count": 5, "pick": "easiest"}, "unknown column 'difficulty'"),
        ({"count": 6001, "pick": "proportional", "difficulty": "level"}, "only 6000 problems"),
        ({"by": "question"}, "8000 evaluation sets"),
        ({"split": "train"}, "is a file"),
    ],
)
def test_a_choice_that_cannot_be_made(file, source, message):
    with pytest.raises(InputError, match=message):
        read_problems(file, **source)


def test_a_column_divides_evaluation_into_named_sets(file, tmp_path):
    sweep = (
        f"base: {{data.eval: {{path: {file}, by: set, count: 10, where: {{level: {{min: 1, max: 2}}}}}}}}\n{ONE_ARM}"
    )
    sets = setup_of(plan_of(tmp_path, sweep)).dataset.eval
    assert {name: [each.row["level"] for each in own] for name, own in sets.items()} == {
        "a_b": ["Level 1"] * 10,
        "c": ["Level 2"] * 10,
    }


def test_the_papers_tiers_on_deepmath():
    def tier(**source):
        problems = read_problems(public_data("deepmath_sample.jsonl"), **source)
        yes_no = sum(each.answer.lower() in ("yes", "no", "true", "false") for each in problems)
        return len(problems), fmean(float(each.row["difficulty"]) for each in problems), yes_no

    whole, easy, hard = tier(), *(tier(count=1000, pick=pick, max_yes_no=0.05) for pick in ("easiest", "proportional"))
    assert (whole[0], easy[0], hard[0], easy[2], hard[2]) == (4990, 1000, 1000, 50, 50)
    assert easy[1] < whole[1] < hard[1]
    count, _, yes_no = tier(max_yes_no=0.1)
    assert (count - yes_no, round(yes_no / count, 3)) == (whole[0] - whole[2], 0.1)
