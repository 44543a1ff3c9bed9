"""Builds runs from another trainer's results, given as rows of arm, seed and score."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from ablate.analysis.external.alignment import ExternalRun, aligned_runs
from ablate.analysis.external.mismatches import mismatch_traps, score_traps
from ablate.analysis.external.table_file import number_reader
from ablate.analysis.findings import Findings, conclude
from ablate.analysis.mechanisms import mechanisms
from ablate.analysis.runs import Rules, Run, by_arm, pairs
from ablate.errors import InputError, Origin, unknown
from ablate.records.manifest import Criterion, Manifest, Trap, cell_label, few_seeds, label_in
from ablate.tables.table import SUMMARY_LABEL, clean, folded
from ablate.tables.text import Row

STANDARD_CELL_COLUMNS = ("cell", "kind", "difficulty", "scale", "architecture")
STEP_NAMES = ("step", r"(.*[/._])?(step|iteration)", r"(.*[/._])?epoch")
SEED_STATISTIC = re.compile(r"(max|min)(imum)?|best|worst|sem?|var(iance)?|count|range|(95% ?)?ci", re.IGNORECASE)
MAX_CELL_VALUES = 8


@dataclass(frozen=True)
class Columns:
    arm: str = "arm"
    seed: str = "seed"
    score: str = "score"
    step: str | None = None
    cells: Sequence[str] | None = None
    decimal: str | None = None


def from_rows(rows: list[Row], columns: Columns) -> tuple[list[ExternalRun], list[str]]:
    """Return the runs, and notes that tell the user how the columns were interpreted."""
    names = list(dict.fromkeys(name for row in rows for name in row.values))
    arm, seed, score = (_column(names, getattr(columns, role), role, rows[0]) for role in ("arm", "seed", "score"))
    detected_step = next(
        (name for pattern in STEP_NAMES for name in names if re.fullmatch(pattern, folded(name))), None
    )
    step = _column(names, columns.step, "step", rows[0]) if columns.step else detected_step
    other_columns = [name for name in names if name not in (arm, seed, score, step)]
    if columns.cells is None:
        cells = _likely_cells(rows, other_columns, arm, seed, step)
    else:
        cells = [_column(other_columns, name, "cell", rows[0]) for name in columns.cells if name]
    read_score = number_reader(rows, score, columns.decimal)
    read_step = number_reader(rows, step, None, whole=True) if step else lambda _: 1
    spellings: dict[tuple[str, str], tuple[str, Origin]] = {}
    results: dict[tuple[Any, ...], ExternalRun] = {}
    places: dict[tuple[Any, ...], Origin] = {}
    blank_rows = 0
    for row in rows:
        name, label, *levels = (_label(row, column, spellings) for column in (arm, seed, *cells))
        run = (name, as_seed(label), *levels)
        result = results.setdefault(
            run, ExternalRun(name, dict(zip(cells, levels, strict=True)), run[1], {}, row.place)
        )
        step_number = int(read_step(row))
        if (first_place := places.setdefault((run, step_number), row.place)) is not row.place:
            description = f"{label_in(name, result.cell)}, seed {run[1]}" + (f", step {step_number}," if step else "")
            raise InputError(
                f"{description} already appears at {first_place}. If another column distinguishes the two rows, "
                "name it with --cell or --step.",
                row.place,
            )
        if step and not clean(row.values.get(score)):  # Trainers log every step, but evaluate only at some.
            blank_rows += 1
        else:
            result.series[step_number] = read_score(row)
    _check_seeds(list(results.values()), seed)
    notes = [f"Cells are defined by these columns: {', '.join(cells)}."] if cells and columns.cells is None else []
    notes += _summary_notes(list(results.values()), arm)
    notes += [f"Rows left out because they have no value for {score}: {blank_rows}."] if blank_rows else []
    if unused := [name for name in other_columns if name not in cells]:
        notes.append(f"Unused columns: {', '.join(unused)}. To split the comparison by a column, use --cell.")
    return list(results.values()), notes


def from_mlflow(runs: list[dict[str, Any]], columns: Columns) -> tuple[list[ExternalRun], list[str]]:
    """Treat each run's parameters and tags as its columns. A run without a seed counts as having a unique seed."""
    usable = [run for run in runs if columns.arm in run["fields"]]
    if not usable:
        raise InputError(
            f"{unknown('parameter', columns.arm, {key for run in runs for key in run['fields']})} "
            "Use --arm to name the parameter that holds the arm."
        )
    if columns.cells is None:
        # ablate logs a run's cell to MLflow under keys with this prefix.
        cells = sorted({key for run in usable for key in run["fields"] if key.startswith("cell.")})
    else:
        cells = list(filter(None, columns.cells))
    results: dict[tuple[Any, ...], ExternalRun] = {}
    for run in usable:
        row = Row(Origin(f"run {run['name']}"), {columns.seed: run["name"]} | run["fields"])
        name, label, *levels = (_label(row, column, {}) for column in (columns.arm, columns.seed, *cells))
        points = [
            Row(Origin(f"run {run['name']}, step {step}"), {columns.score: value})
            for step, value in run["history"].items()
        ]
        series = dict(zip(run["history"], map(number_reader([], columns.score, "."), points), strict=True))
        cell = {key.removeprefix("cell."): level for key, level in zip(cells, levels, strict=True)}
        result = ExternalRun(name, cell, as_seed(label), series, row.place, run["finished"], run["running"])
        if (first_result := results.setdefault((name, result.seed, *levels), result)) is not result:
            raise InputError(
                f"{name}, seed {label} already appears as {first_result.place}. Use --cell to name a parameter that "
                "distinguishes the two runs, or delete one of them.",
                row.place,
            )
    left_out, seedless = len(runs) - len(usable), sum(columns.seed not in run["fields"] for run in usable)
    notes = [f"Runs left out because they have no value for {columns.arm}: {left_out}."] if left_out else []
    if seedless:
        notes.append(f"Runs with no value for {columns.seed}: {seedless}. Each is treated as having a unique seed.")
    return list(results.values()), notes


def judge(
    results: list[ExternalRun],
    baseline: str,
    criterion: Criterion,
    notes: list[str],
    spread: float | None = None,
    **metadata: str,
) -> Findings:
    """Compute the verdicts. `metadata` holds the report's name, question and command."""
    baseline = named_arm(baseline, list(dict.fromkeys(result.arm for result in results)))
    runs = _runs(results, baseline, criterion, notes, spread)
    traps = score_traps(runs, baseline, "Keep only the rows for steps that both arms have.") + _misspelt_arms(results)
    return _findings(runs, baseline, notes, traps, metadata)


def judge_logs(
    results: list[ExternalRun],
    baseline: str,
    criterion: Criterion,
    notes: list[str],
    traps: list[Trap],
    spread: float | None = None,
    **metadata: str,
) -> Findings:
    """Like `judge`, for runs that have training metrics too."""
    runs = _runs(results, baseline, criterion, notes, spread)
    left_out = [run for run in runs if not run.ended and criterion.metric in run.metrics.columns]
    notes += [f"{run.id} is left out. {run.outcome.reason}" for run in left_out]
    end = min((run.schedule[-1] for run in runs if run.outcome.status == "finished"), default=0)
    traps = mismatch_traps(runs, baseline, f"To compare them at the same steps, pass --until {end}.") + traps
    findings = _findings(runs, baseline, notes, traps, metadata)
    return replace(
        findings,
        mechanisms=mechanisms(findings.manifest, runs, findings.changes),
        # These are device-hours, and a log does not say how many devices there were.
        comparisons=[each.model_copy(update={"hours_per_seed": None}) for each in findings.comparisons],
    )


def named_arm(baseline: str, arms: list[str]) -> str:
    baseline = next((arm for arm in arms if arm.casefold() == clean(baseline).casefold()), baseline)
    if baseline not in arms:
        raise InputError(unknown("arm", baseline, arms), Origin("--baseline"))
    return baseline


def _runs(
    results: list[ExternalRun], baseline: str, criterion: Criterion, notes: list[str], spread: float | None
) -> list[Run]:
    grouped: dict[str, dict[str, list[ExternalRun]]] = {}
    for result in results:
        grouped.setdefault(cell_label(result.cell), {baseline: []}).setdefault(result.arm, []).append(result)
    runs = []
    for label, cell in grouped.items():
        if not cell[baseline]:
            raise InputError(
                f"the cell {label} has no runs of the baseline, {baseline}.", list(cell.values())[1][0].place
            )
        if criterion.paired:
            _check_pairs(cell, baseline)
        runs += aligned_runs(cell, criterion, Rules(spread=spread), notes)
    return runs


def _findings(
    runs: list[Run], baseline: str, notes: list[str], traps: list[Trap], metadata: dict[str, str]
) -> Findings:
    criterion, spread = runs[0].criterion, runs[0].rules.spread
    variants = [arm_runs[0].variant for cell in by_arm(runs) for arm_runs in cell.values()]
    seed_count = min(len(variant.run_ids) for variant in variants)
    fields = {"profile": "", "criterion": criterion, "baseline": baseline, "variants": variants, "notes": notes}
    has_spread = bool(spread) or all(max(map(len, pair)) > 2 for pair in pairs(runs, baseline))
    traps = few_seeds(seed_count, has_spread=has_spread) + traps
    fields |= {"seeds": list(range(seed_count)), "traps": traps, "spread": spread}
    return conclude(Manifest.model_validate(metadata | fields), runs)


def as_seed(label: str) -> int | str:
    """A spreadsheet may write 1 as 1.0 or 01."""
    return int(match[1]) if (match := re.fullmatch(r"(\d{1,30})([.,]0{1,2})?", label, re.ASCII)) else label


def _check_seeds(results: list[ExternalRun], column: str) -> None:
    numbered = sum(isinstance(result.seed, int) for result in results)
    for result in results:
        if isinstance(result.seed, str) and (
            SUMMARY_LABEL.fullmatch(result.seed) or SEED_STATISTIC.fullmatch(result.seed) or 2 * numbered > len(results)
        ):
            raise InputError(f"{column} is {result.seed!r}. If this is a summary row, remove it.", result.place)


def _misspelt_arms(results: list[ExternalRun]) -> list[Trap]:
    """A typing error in one row makes an arm of one run, with a seed that the arm with the right name lacks."""
    arms: dict[str, set[tuple[str, int | str]]] = {}
    for result in results:
        arms.setdefault(result.arm, set()).add((cell_label(result.cell), result.seed))
    traps = []
    for result in (result for result in results if len(arms[result.arm]) == 1):
        candidates = [
            arm
            for arm, runs in arms.items()
            if len(runs) > 1 and runs.isdisjoint(arms[result.arm]) and _numbers_in(arm) == _numbers_in(result.arm)
        ]
        for name in get_close_matches(result.arm, candidates, n=1, cutoff=0.75):
            message = (
                f"This arm has one run ({result.place}), with a seed that {name} lacks. If the name is a typing error "
                f"for {name}, correct it."
            )
            traps.append(Trap(kind="misspelt_arm", arm=result.arm, cell=result.cell, message=message))
    return traps


def _numbers_in(name: str) -> list[str]:
    return re.findall(r"\d+", name)


def _summary_notes(results: list[ExternalRun], column: str) -> list[str]:
    """`sum` and `mean` are also good names for arms, so only one that lacks the other arms' seeds is refused."""
    seeds: dict[str, set[int | str]] = {}
    for result in results:
        seeds.setdefault(result.arm, set()).add(result.seed)
    notes: dict[tuple[str, str], str] = {}
    for result in results:
        if SUMMARY_LABEL.fullmatch(result.arm) and len(seeds[result.arm]) == 1 < max(map(len, seeds.values())):
            raise InputError(
                f"{column} is {result.arm!r}. If this is a summary row, remove it. Otherwise rename the arm.",
                result.place,
            )
        for name, label in ((column, result.arm), *result.cell.items()):
            if SUMMARY_LABEL.fullmatch(label):
                note = f"Warning: {result.place}: {name} is {label!r}. If such rows sum up the others, remove them."
                notes.setdefault((name, label), note)
    return list(notes.values())


def _check_pairs(cell: dict[str, list[ExternalRun]], baseline: str) -> None:
    for arm, results in cell.items():
        if {result.seed for result in results}.isdisjoint(result.seed for result in cell[baseline]):
            raise InputError(
                f"{arm} and {baseline} have no seed in common, so they cannot be paired.", results[0].place
            )


def _column(names: list[str], requested: str, role: str, first_row: Row) -> str:
    matches = [requested] if requested in names else [name for name in names if folded(name) == folded(requested)]
    if len(matches) != 1:
        cause = f"{' and '.join(matches)} both match {requested!r}" if matches else f"there is no column {requested!r}"
        raise InputError(
            f"{cause}. Name it with --{role}. The columns are: {', '.join(names)}.", Origin(first_row.place.source)
        )
    return matches[0]


def _label(row: Row, column: str, spellings: dict[tuple[str, str], tuple[str, Origin]]) -> str:
    if not (text := clean(row.values.get(column))):
        raise InputError(f"{column} is empty.", row.place)
    first_spelling, place = spellings.setdefault((column, text.casefold()), (text, row.place))
    if first_spelling != text:
        raise InputError(
            f"{column} is {text!r} here and {first_spelling!r} at {place}. "
            "Use one spelling, or names that differ by more than case.",
            row.place,
        )
    return text


def _likely_cells(rows: list[Row], other_columns: list[str], arm: str, seed: str, step: str | None) -> list[str]:
    """Guess which columns define cells.

    A column does if it has a standard name, or if rows would be duplicates without it and each of its few values occurs
    with several arms.
    """

    def count_distinct(*columns: str | None) -> int:
        return len({tuple(clean(row.values.get(column or "")) for column in columns) for row in rows})

    def is_crossed(column: str) -> bool:
        arms: dict[str, set[str]] = {}
        for row in rows:
            arms.setdefault(clean(row.values.get(column)), set()).add(clean(row.values.get(arm)))
        return sum(len(value_arms) > 1 for value_arms in arms.values()) >= (
            1 if folded(column) in STANDARD_CELL_COLUMNS else len(arms)
        )

    cells = [name for name in other_columns if folded(name) in STANDARD_CELL_COLUMNS and is_crossed(name)]
    for name in other_columns:
        if count_distinct(arm, seed, step, *cells, name) > count_distinct(arm, seed, step, *cells) and is_crossed(name):
            cells += [name] if count_distinct(name) <= min(MAX_CELL_VALUES, len(rows) / 4) else []
    return cells
