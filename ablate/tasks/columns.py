"""Finds a table's question and answer columns, in verl's, TRL's or a custom layout, and turns rows into problems."""

import re
from collections.abc import Iterable, Iterator
from itertools import compress, islice, repeat
from typing import Any

from numpy.typing import NDArray

from ablate.errors import InputError, Origin, unknown
from ablate.tables.table import Column, Table, folded, inside, matching, unpacked
from ablate.tasks.fields import answer_of, as_text, prompt_of
from ablate.tasks.problem import Messages, Problem
from ablate.tasks.problems import facts_of

DEFAULT_COLUMNS = {
    "question": ("prompt", "question", "problem", "messages"),
    "answer": ("reward_model.ground_truth", "ground_truth", "answer", "final_answer", "solution"),
    "response": ("response", "completion", "solution_str", "output"),
}
HEADINGS = [name.partition(".")[0] for names in DEFAULT_COLUMNS.values() for name in names]
STRUCT_COLUMNS = ("reward_model", "extra_info")
MEDIA_COLUMNS = ("image", "images", "videos", "audios")
DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")
MAX_ROWS_SEARCHED = 1000


def _find_column(table: Table, name: str) -> Column | None:
    """`a.b` is a column of that name, or else the field `b` inside the column `a`."""
    if exact := matching(name, table.names):
        return (exact,)
    first, *fields = name.split(".")
    if fields and (outer := matching(first, table.names)):
        column = (outer, *fields)
        return column if any(value is not None for value in islice(table.values(column), MAX_ROWS_SEARCHED)) else None
    return None


def named(table: Table, name: str) -> Column:
    if column := _find_column(table, name):
        return column
    first_row = {key: unpacked(value) for key, value in table.row(0).items()}
    fields = [f"{key}.{field}" for key, value in first_row.items() if isinstance(value, dict) for field in value]
    raise InputError(unknown("column", name, [*table.names, *fields]), Origin(table.place(0).source))


def column_for(table: Table, role: str, chosen: str | None) -> Column | None:
    return (
        named(table, chosen)
        if chosen
        else next(filter(None, (_find_column(table, name) for name in DEFAULT_COLUMNS[role])), None)
    )


def missing(table: Table, role: str) -> InputError:
    message = f"no {role} column among {table.names!r:.400}. Name it, as in {{path: FILE, {role}: COLUMN}}."
    return InputError(message, Origin(table.place(0).source))


def whole_row(table: Table, index: int) -> dict[str, Any]:
    """The row as a user's reward function receives it."""
    return {
        name: unpacked(value) if folded(name) in STRUCT_COLUMNS else value for name, value in table.row(index).items()
    }


class Reader:
    """Reads problems from a table's rows.

    `graded` means that a reward compares responses with the answer. Otherwise the answer may be missing or of any type.
    If `needs_question` is false, the question column is optional.
    """

    def __init__(
        self, table: Table, question: str | None, answer: str | None, *, graded: bool, needs_question: bool = True
    ) -> None:
        self._table = table
        self._graded = graded
        self._answer = column_for(table, "answer", answer)
        self._question = column_for(table, "question", question)
        if needs_question and not self._question:
            raise missing(table, "question")
        if graded and not self._answer:
            raise missing(table, "answer")
        for name in table.names:
            if name in MEDIA_COLUMNS and any(islice(table.values((name,)), MAX_ROWS_SEARCHED)):
                raise InputError(f"the column {name!r} is not empty, but prompts must be text only.", table.place(0))

    def facts(self, wanted: Iterable[bool]) -> NDArray[Any]:
        """Validates the rows where `wanted` is true, and returns a `FACTS` record for each one."""
        index = 0

        def rows() -> Iterator[tuple[int, str, Messages, str]]:
            nonlocal index
            assert self._question
            answers = self._table.values(self._answer) if self._answer else repeat(None)
            pairs = zip(self._table.values(self._question), answers, strict=False)
            for index, (prompt, truth) in compress(enumerate(pairs), wanted):
                yield index, *self._read(prompt, truth, index)

        try:
            return facts_of(rows())
        except UnicodeEncodeError:
            raise InputError(
                "this row contains an unpaired Unicode surrogate, which is not valid text.", self._table.place(index)
            ) from None

    def problem(self, index: int) -> Problem:
        row = whole_row(self._table, index)
        prompt, truth = (
            inside(row[column[0]], column[1:]) if column else None for column in (self._question, self._answer)
        )
        question, messages, answer = self._read(prompt, truth, index)
        return Problem(question, answer, None, messages, truth, row)

    def _read(self, prompt: Any, truth: Any, index: int) -> tuple[str, Messages, str]:
        column = self._question
        try:
            question, messages = prompt_of(prompt) if column else ("", ())
            if messages and messages[-1][0] == "assistant" and column and folded(column[-1]) != "prompt":
                raise InputError(
                    "ends with the assistant's reply. To have the model continue it, rename the column to `prompt`."
                )
            column = self._answer
            if not self._graded:
                return question, messages, "" if truth is None else as_text(truth) or str(truth)
            answer = answer_of(truth)
            if self._table.decimal_commas and DECIMAL_COMMA.fullmatch(answer):
                raise InputError(
                    f"holds {answer}, which is ambiguous. Use a decimal point, or a space after the comma in a list."
                )
        except InputError as error:
            raise InputError(f"column {'.'.join(column or ())!r} {error}", self._table.place(index)) from None
        return question, messages, answer
