"""Runs that were made with another trainer, from rows of arm, seed and score."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median_high
from typing import Any

from ablate.analysis.findings import Findings, conclude
from ablate.analysis.runs import Metrics, Run, Series, by_arm, pairs
from ablate.analysis.table_file import number_reader
from ablate.errors import InputError, Origin, unknown
from ablate.records.manifest import Cell, Criterion, Manifest, Trap, Variant, cell_label, few_seeds, label_in
from ablate.records.run_folder import Outcome
from ablate.tables.table import clean, folded
from ablate.tables.text import Row

USUAL_CELLS = ("cell", "kind", "difficulty", "scale", "architecture")
STEP_NAMES = ("step", r"(.*[/._])?(step|iteration)", r"(.*[/._])?epoch")
SUMMARIES = re.compile(r"mean|av(g|erage)|median|std\w*|sd|sum|total|all", re.IGNORECASE)
MOST_LEVELS = 8
COMPLETE = 0.95  # Of the steps. Runs that log by the clock do not all end on the same one.


@dataclass(frozen=True)
class Columns:
    arm: str = "arm"
    seed: str = "seed"
    score: str = "score"
    step: str | None = None
    cells: Sequence[str] | None = None
    decimal: str | None = None


@dataclass(frozen=True)
class ExternalRun:
    """One run's scores."""

    arm: str
    cell: Cell
    seed: int | str
    series: Series
    place: Origin
    finished: bool = True


def from_rows(rows: list[Row], asked: Columns) -> tuple[list[ExternalRun], list[str]]:
    """Also notes on how the columns were understood."""
    names = list(dict.fromkeys(name for row in rows for name in row.values))
    arm, seed, score = (_column(names, getattr(asked, role), role, rows[0]) for role in ("arm", "seed", "score"))
    usual = next((name for pattern in STEP_NAMES for name in names if re.fullmatch(pattern, folded(name))), None)
    step = _column(names, asked.step, "step", rows[0]) if asked.step else usual
    others = [name for name in names if name not in (arm, seed, score, step)]
    if asked.cells is None:
        cells = _likely_cells(rows, others, arm, seed, step)
    else:
        cells = [_column(others, name, "cell", rows[0]) for name in asked.cells if name]
    read_score = number_reader(rows, score, asked.decimal)
    read_step = number_reader(rows, step, None, whole=True) if step else lambda _: 1
    spellings: dict[tuple[str, str], tuple[str, Origin]] = {}
    results: dict[tuple[Any, ...], ExternalRun] = {}
    places: dict[tuple[Any, ...], Origin] = {}
    blanks = 0
    for row in rows:
        name, label, *levels = (_label(row, column, spellings) for column in (arm, seed, *cells))
        run = (name, as_seed(label), *levels)
        result = results.setdefault(
            run, ExternalRun(name, dict(zip(cells, levels, strict=True)), run[1], {}, row.place)
        )
        if (first := places.setdefault((run, at := int(read_step(row))), row.place)) is not row.place:
            what = f"{label_in(name, result.cell)}, seed {run[1]}" + (f", step {at}," if step else "")
            raise InputError(
                f"{what} is repeated from {first}. If a column tells them apart, give --cell or --step.", row.place
            )
        if step and not clean(row.values.get(score)):  # A trainer logs every step, and evaluates at some.
            blanks += 1
        else:
            result.series[at] = read_score(row)
    _check_seeds(list(results.values()), seed)
    notes = [f"The cells are the values of {', '.join(cells)}."] if cells and asked.cells is None else []
    notes += [f"{blanks} rows have no {score}, and are left out."] if blanks else []
    if unused := [name for name in others if name not in cells]:
        notes.append(f"Not used: {', '.join(unused)}. To compare within a column's values, give --cell.")
    return list(results.values()), notes


def from_mlflow(runs: list[dict[str, Any]], asked: Columns) -> tuple[list[ExternalRun], list[str]]:
    """A run's parameters and tags are its columns. One without a seed counts as a seed of its own."""
    usable = [run for run in runs if asked.arm in run["fields"]]
    if not usable:
        raise InputError(
            f"{unknown('parameter', asked.arm, {key for run in runs for key in run['fields']})} Give --arm."
        )
    if asked.cells is None:
        cells = sorted({key for run in usable for key in run["fields"] if key.startswith("cell.")})  # As we log them.
    else:
        cells = list(filter(None, asked.cells))
    results: dict[tuple[Any, ...], ExternalRun] = {}
    for run in usable:
        row = Row(Origin(f"run {run['name']}"), {asked.seed: run["name"]} | run["fields"])
        name, label, *levels = (_label(row, column, {}) for column in (asked.arm, asked.seed, *cells))
        points = [Row(Origin(f"run {run['name']}, step {at}"), {asked.score: x}) for at, x in run["history"].items()]
        series = dict(zip(run["history"], map(number_reader([], asked.score, "."), points), strict=True))
        cell = {key.removeprefix("cell."): level for key, level in zip(cells, levels, strict=True)}
        result = ExternalRun(name, cell, as_seed(label), series, row.place, run["finished"])
        if (first := results.setdefault((name, result.seed, *levels), result)) is not result:
            raise InputError(
                f"{name}, seed {label} is repeated from {first.place}. Give --cell, or delete one.", row.place
            )
    left_out, seedless = len(runs) - len(usable), sum(asked.seed not in run["fields"] for run in usable)
    notes = [f"{left_out} runs have no {asked.arm}, and are left out."] if left_out else []
    return list(results.values()), notes + [f"{seedless} runs have no {asked.seed}: each counts as one."] * bool(
        seedless
    )


def judge(results: list[ExternalRun], baseline: str, criterion: Criterion, notes: list[str], **about: str) -> Findings:
    """`about` holds the name, the question and the command."""
    arms = list(dict.fromkeys(result.arm for result in results))
    baseline = next((arm for arm in arms if arm.casefold() == clean(baseline).casefold()), baseline)
    if baseline not in arms:
        raise InputError(unknown("arm", baseline, arms), Origin("--baseline"))
    grouped: dict[str, dict[str, list[ExternalRun]]] = {}
    for result in results:
        grouped.setdefault(cell_label(result.cell), {baseline: []}).setdefault(result.arm, []).append(result)
    runs = []
    for label, cell in grouped.items():
        if not cell[baseline]:
            raise InputError(f"there is no {baseline} in the cell {label}.", list(cell.values())[1][0].place)
        if criterion.paired:
            _check_pairs(cell, baseline)
        runs += _runs(cell, criterion, notes)
    variants = [own[0].variant for cell in by_arm(runs) for own in cell.values()]
    fewest = min(len(variant.run_ids) for variant in variants)
    facts = {"profile": "", "criterion": criterion, "baseline": baseline, "variants": variants, "notes": notes}
    facts |= {"seeds": list(range(fewest)), "traps": few_seeds(fewest) + _unlike(runs, baseline)}
    return conclude(Manifest.model_validate(about | facts), runs)


def as_seed(label: str) -> int | str:
    """A spreadsheet may write 1 as 1.0 or 01."""
    return int(found[1]) if (found := re.fullmatch(r"(\d{1,30})([.,]0{1,2})?", label, re.ASCII)) else label


def _check_seeds(results: list[ExternalRun], column: str) -> None:
    numbered = sum(isinstance(result.seed, int) for result in results)
    for result in results:
        if isinstance(result.seed, str) and (SUMMARIES.fullmatch(result.seed) or 2 * numbered > len(results)):
            raise InputError(f"{column} is {result.seed!r}. If this row sums up others, remove it.", result.place)


def _check_pairs(cell: dict[str, list[ExternalRun]], baseline: str) -> None:
    for arm, own in cell.items():
        if {each.seed for each in own}.isdisjoint(each.seed for each in cell[baseline]):
            raise InputError(f"{arm} and {baseline} share no seed, so they cannot be paired.", own[0].place)


def _runs(cell: dict[str, list[ExternalRun]], criterion: Criterion, notes: list[str]) -> list[Run]:
    """All are scored at the same steps where they can be. Otherwise the curve's slope would pass for an effect."""
    everyone = [result for own in cell.values() for result in own]
    has_curves = any(len(result.series) > 1 for result in everyone)
    end = median_high(max(result.series, default=0) for result in everyone)
    limit = end / COMPLETE if has_curves else math.inf
    if longer := sum(max(result.series, default=0) > limit for result in everyone):
        notes.append(f"{longer} runs went on past step {end}, where most ended, and are scored there.")
    steps = {id(result): [step for step in sorted(result.series) if step <= limit] for result in everyone}
    ends = {arm: max(max(steps[id(result)], default=0) for result in own) for arm, own in cell.items()}

    def is_complete(result: ExternalRun) -> bool:
        own = steps[id(result)]
        return bool(own) and result.finished and (not has_curves or own[-1] >= COMPLETE * ends[result.arm])

    complete = [set(steps[id(result)]) for result in everyone if is_complete(result)]
    shared = sorted(set.intersection(*complete)) if complete else []
    shared = shared if shared and shared[-1] >= COMPLETE * max(ends.values()) else []
    runs = []
    for arm, own in cell.items():
        facts = {"arm": arm, "cell": own[0].cell, "run_ids": [str(result.place) for result in own]}
        variant = Variant.model_validate(facts | {"config": {}, "differences": [], "evaluation_steps": [0, ends[arm]]})
        for result in own:
            reason = f"It did not finish: its last step is {max(result.series, default=0)}, of {ends[arm]}."
            outcome = Outcome("finished") if is_complete(result) else Outcome("pending", reason)
            metrics = Metrics({step: {criterion.metric: result.series[step]} for step in steps[id(result)]})
            schedule = [0, *([step for step in shared or steps[id(result)] if step] or [0])]
            runs.append(Run(str(result.place), variant, result.seed, outcome, metrics, criterion, schedule))
    return runs


def _unlike(runs: list[Run], baseline: str) -> list[Trap]:
    traps = []
    for own, theirs in pairs(runs, baseline):
        sides = [[run for run in side if run.score is not None] for side in (own, theirs)]
        if not all(sides):
            continue
        found = {}
        at, usual = (fmean(step for run in side for step in run.scored_steps) for side in sides)
        if min(at, usual) < COMPLETE * max(at, usual):
            found["unequal_steps"] = (
                f"It was scored around step {at:.0f}, and {baseline} around step {usual:.0f}. Keep only the rows of "
                "steps that both have."
            )
        sizes = sorted(abs(run.score) for side in sides for run in side if run.score)
        if any(low <= 1 < high <= 100 and high > 20 * low for low, high in pairwise(sizes)):
            found["mixed_scales"] = "Some scores are at most 1, and others far above. Are some of them in percent?"
        traps += [
            Trap(kind=kind, arm=own[0].variant.arm, cell=own[0].variant.cell, message=found[kind]) for kind in found
        ]
    return traps


def _column(names: list[str], wanted: str, role: str, first: Row) -> str:
    found = [wanted] if wanted in names else [name for name in names if folded(name) == folded(wanted)]
    if len(found) != 1:
        cause = f"{' and '.join(found)} could both be {wanted!r}" if found else f"there is no column {wanted!r}"
        raise InputError(
            f"{cause}. Name it with --{role}. The columns are: {', '.join(names)}.", Origin(first.place.source)
        )
    return found[0]


def _label(row: Row, column: str, spellings: dict[tuple[str, str], tuple[str, Origin]]) -> str:
    if not (text := clean(row.values.get(column))):
        raise InputError(f"{column} is empty.", row.place)
    first, place = spellings.setdefault((column, text.casefold()), (text, row.place))
    if first != text:
        raise InputError(f"{column} is {text!r} here and {first!r} at {place}. Spell them alike, or apart.", row.place)
    return text


def _likely_cells(rows: list[Row], others: list[str], arm: str, seed: str, step: str | None) -> list[str]:
    """Those with a usual name and, if rows would otherwise repeat, those whose every value occurs with several arms."""

    def distinct(*columns: str | None) -> int:
        return len({tuple(clean(row.values.get(column or "")) for column in columns) for row in rows})

    def is_crossed(column: str) -> bool:
        arms: dict[str, set[str]] = {}
        for row in rows:
            arms.setdefault(clean(row.values.get(column)), set()).add(clean(row.values.get(arm)))
        return sum(len(each) > 1 for each in arms.values()) >= (1 if folded(column) in USUAL_CELLS else len(arms))

    cells = [name for name in others if folded(name) in USUAL_CELLS and is_crossed(name)]
    for name in others:
        if distinct(arm, seed, step, *cells, name) > distinct(arm, seed, step, *cells) and is_crossed(name):
            cells += [name] if distinct(name) <= min(MOST_LEVELS, len(rows) / 4) else []
    return cells
