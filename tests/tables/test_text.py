"""CSV files, as people and spreadsheets save them."""

import pytest

from ablate.errors import InputError
from ablate.tables import read_table
from support import write

EXPECTED = ["prompt", "question", "answer", "meta.text", ""]


def rows_of(path):
    return [(row.place.line, row.values) for row in read_table(path, EXPECTED).rows]


@pytest.mark.parametrize("column", ["prompt", "meta"])
@pytest.mark.parametrize(
    ("field", "line"),
    [
        ("Compute ||x|| + 1", 2),
        ("for (;;) x; y; z", 2),
        ('"Fill in:\n| question | answer |\n| 1 + 1 | |"', 4),
        ("'a' or \\frac{1}{2}\\", 2),
    ],
)
def test_punctuation_in_a_row_does_not_make_it_the_header(tmp_path, column, field, line):
    path = write(tmp_path / "a.csv", f"{column},tests\n{field},t2\n")
    assert rows_of(path) == [(line, {column: field.strip('"'), "tests": "t2"})]


@pytest.mark.parametrize("title", ["", "Question", "Our sums, by level, 2024", 'The 5" set', "sep=;"])
def test_lines_above_the_header_are_skipped_and_counted(tmp_path, title):
    path = write(tmp_path / "a.csv", f"{title}\n\nquestion;answer\na, b;1\n")
    assert rows_of(path) == [(4, {"question": "a, b", "answer": "1"})]


def test_an_error_has_its_line_in_the_file(tmp_path):
    with pytest.raises(InputError, match=r"a\.csv:5: this is not valid CSV"):
        rows_of(write(tmp_path / "a.csv", 'Title\nquestion,answer\n"a\nb",1\n"c"d,2\n'))
