"""A report table, and its export as CSV, Markdown and LaTeX. Text from users and models is escaped in each."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ablate.terminal import printable

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
LATEX |= {char: "\\" + char for char in "&%$#_{}"}


class NumberText(str):
    """A formatted number. It is right-aligned, and left unescaped in CSV so that spreadsheets read it as a number."""


@dataclass(frozen=True)
class ReportTable:
    name: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    @classmethod
    def of(cls, name: str, rows: Sequence[dict[str, str]]) -> "ReportTable":
        """Build a table from rows keyed by heading. A column that is empty in every row is left out."""
        headings = [key for key in dict.fromkeys(key for row in rows for key in row) if any(r.get(key) for r in rows)]
        return cls(name, headings, [[row.get(key, "") for key in headings] for row in rows])

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(row[index], NumberText) for row in self.rows) for index in range(len(self.headings))]

    def csv(self) -> str:
        text = io.StringIO()
        csv.writer(text).writerows([list(map(_escape_formulas, row)) for row in (self.headings, *self.rows)])
        return "\ufeff" + text.getvalue()  # Excel needs the byte-order mark to recognise UTF-8.

    def markdown(self) -> str:
        rule = ["---:" if numeric else "---" for numeric in self.numeric]
        head, *body = ([_markdown(cell) for cell in row] for row in (self.headings, *self.rows))
        return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *body))

    def latex(self) -> str:
        head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in (self.headings, *self.rows))
        columns = "".join("r" if numeric else "l" for numeric in self.numeric)
        return "\n".join(
            [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", "\\end{tabular}\n"]
        )


def _escape_formulas(cell: str) -> str:
    """Escape a formula at the start of the cell, or after a semicolon or newline, where some spreadsheets split it."""
    return cell if isinstance(cell, NumberText) else re.sub(r"(^|[;\n])(?=[\s\"]*[-=+@])", r"\1'", printable(cell))


def _one_line(cell: str) -> str:
    return printable(cell).replace("\n", "; ")


def _markdown(cell: str) -> str:
    return re.sub(r"([\\`*_{}\[\]<>|&~$!#])", r"\\\1", _one_line(cell))


def _latex(cell: str) -> str:
    text = "".join(LATEX.get(char, char) for char in _one_line(cell))
    return text.replace("-", "$-$", 1) if isinstance(cell, NumberText) and text.startswith("-") else text
