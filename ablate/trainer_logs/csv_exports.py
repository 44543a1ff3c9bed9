"""W&B's CSV exports: a chart, with a column for each run; the table of runs; or rows of steps, for any runs."""

import math
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from ablate.errors import InputError, Origin
from ablate.tables.numbers import decimal_mark, parse_number
from ablate.tables.table import SUMMARY_LABEL, clean, matching
from ablate.tables.text import Row, TextTable, read_text_table
from ablate.trainer_logs.log import STEP_FIELDS, History, Keep, Log, NoMetricsError, as_step

CHART_KIND, RUNS_KIND, ROWS_KIND = "W&B's export of a chart", "W&B's table of runs", "CSV with a row per step"
RUN_COLUMNS = ("run", "run_name", "name", "run_id")
NON_FINITE = re.compile(r"[-+]?(nan|inf(inity)?)", re.IGNORECASE)
RANGE = ("__MIN", "__MAX")
Reader = Callable[[Row], float | None]


def read_csv(path: Path, keep: Keep | None) -> list[Log]:
    table = read_text_table(path, [*STEP_FIELDS, *RUN_COLUMNS])
    if not table.rows:
        raise NoMetricsError("this file has no rows.", Origin(str(path)))
    if 2 * sum(" - " in column for column in table.names) >= len(table.names):
        return _read_chart(table, path, keep)
    step_columns = [column for name in STEP_FIELDS if (column := matching(name, table.names))]
    run_column = next(filter(None, (matching(name, table.names) for name in RUN_COLUMNS)), "")
    metrics = {column: column for column in table.names if column not in (run_column, *step_columns)}
    for row in table.rows if run_column else ():
        if SUMMARY_LABEL.fullmatch(name := clean(row.values.get(run_column))):
            raise InputError(f"{run_column} is {name!r}. If this is a summary row, remove it.", row.place)
    if run_column and ("State" in table.names or not step_columns):
        return _read_runs(table, run_column, step_columns, metrics, keep)
    if not step_columns:
        raise InputError(
            f"this table has no step column. Its columns are: {', '.join(table.names[:20])}. If it has a row for each "
            "run, pass it without an arm's name, and name its columns with --arm, --seed and --score.",
            Origin(str(path)),
        )
    runs: dict[str, list[tuple[int, Row]]] = {}
    for step, row in _steps(table, step_columns):
        runs.setdefault(clean(row.values.get(run_column)) or str(path), []).append((step, row))
    readers = _readers(table, metrics, keep)
    return [_history(steps, readers).log(run, ROWS_KIND) for run, steps in runs.items()]


def _read_runs(
    table: TextTable, run_column: str, step_columns: list[str], metrics: dict[str, str], keep: Keep | None
) -> list[Log]:
    """Each row has a run's last values. W&B lets runs share a name."""
    names = [clean(row.values.get(run_column)) for row in table.rows]
    counts, readers, logs = Counter(names), _readers(table, metrics, keep), []
    if "State" not in table.names and len(counts) < len(names):
        raise InputError(
            f"{counts.most_common(1)[0][0]} has several rows, but this table has no step column.", table.rows[0].place
        )
    steps = {id(row): step for step, row in _steps(table, step_columns)}
    for name, row in zip(names, table.rows, strict=True):
        state = clean(row.values.get("State")) or "finished"
        is_finished = state.casefold() == "finished"
        history = _history([(steps.get(id(row), 1), row)] * is_finished, readers)
        note = "Only its last value is known." if is_finished else f"Its state is {state}, so its values are not used."
        logs.append(history.log(name + f" (line {row.place.line})" * (counts[name] > 1), RUNS_KIND, [note]))
    return logs


def _read_chart(table: TextTable, path: Path, keep: Keep | None) -> list[Log]:
    columns = [column for column in table.names if " - " in column]
    axis = next((name for name in table.names if name not in columns and re.search(r"step|iter", name, re.I)), None)
    if not axis:
        raise InputError(
            f"the chart's x-axis is {table.names[0]!r}. Set it to the training step, and export it again.",
            Origin(str(path)),
        )
    runs: dict[str, dict[str, str]] = {}
    for column in columns:
        run, _, metric = column.rpartition(" - ")
        if not metric.endswith(RANGE) and metric != "_step":
            _check_ungrouped(table, column)
            runs.setdefault(run, {})[metric] = column
    steps = _steps(table, [axis])
    logs = []
    for run, metrics in runs.items():
        own_steps = [(step, row) for step, row in steps if any(map(row.values.get, metrics.values()))]
        logs.append(_history(own_steps, _readers(table, metrics, keep)).log(run, CHART_KIND))
    return logs


def _check_ungrouped(table: TextTable, column: str) -> None:
    """W&B calls a group's line `Group: NAME`, or `KEY: VALUE` if the runs are grouped by a setting."""
    for row in table.rows if re.match(r"\S+: ", column) else ():
        if len({row.values.get(column + end) for end in RANGE}) > 1:
            raise InputError(
                f"{column!r} is the mean of a group of runs, which hides their spread. Turn off the chart's "
                "grouping, and export it again.",
                row.place,
            )


def _steps(table: TextTable, columns: list[str]) -> list[tuple[int, Row]]:
    """The rows that have a step. `_step` is only used if there is no better column, since it counts differently."""
    columns = [column for column in columns if column != "_step"] or columns
    readers = {column: _number_reader(table, column, whole=True) for column in columns}
    steps = []
    for row in table.rows:
        if column := next((column for column in columns if clean(row.values.get(column))), None):
            if (step := as_step(readers[column](row))) is None:
                raise InputError(f"{column} should be a whole number, but is {row.values[column]!r:.80}.", row.place)
            steps.append((step, row))
    is_descending = [step for step, _ in steps] == sorted((step for step, _ in steps), reverse=True)
    return sorted(steps, key=lambda pair: pair[0]) if is_descending else steps


def _readers(table: TextTable, columns: dict[str, str], keep: Keep | None) -> dict[str, Reader]:
    return {metric: _number_reader(table, column) for metric, column in columns.items() if not keep or keep(metric)}


def _history(steps: list[tuple[int, Row]], readers: dict[str, Reader]) -> History:
    history = History(None)
    for step, row in steps:
        history.add_fields(step, {metric: read(row) for metric, read in readers.items()})
    return history


def _number_reader(table: TextTable, column: str, *, whole: bool = False) -> Reader:
    """The reader returns None for an empty cell, and for every cell of a column that is mostly text."""
    values = [row.values.get(column) for row in table.rows]
    remedy = "Export the file again, without opening it in a spreadsheet."
    mark = decimal_mark(values, table.place, column, remedy, whole=whole)
    numbers = {
        value: math.nan if NON_FINITE.fullmatch(clean(value)) else parse_number(value, mark)
        for value in set(values)
        if clean(value)
    }
    is_text = 2 * sum(number is None for number in numbers.values()) > len(numbers)

    def read(row: Row) -> float | None:
        if is_text or (value := row.values.get(column)) not in numbers:
            return None
        if numbers[value] is None:
            raise InputError(f"{column} should be a number, but is {value!r:.80}.", row.place)
        return numbers[value]

    return read
