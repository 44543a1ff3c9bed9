"""Tests a sweep's claims against the results of its runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ablate.analysis import statistics
from ablate.analysis.contrasts import Contrast, Weighted, difference
from ablate.analysis.runs import Run, by_arm
from ablate.analysis.scoreboard import Scoreboard
from ablate.analysis.statistics import ALPHA, Estimate
from ablate.records.claims import Claim, Expectation, Place
from ablate.records.manifest import Cell, Record, Trap, cell_label, show

Ruling = Literal["not testable in this profile", "contradicted", "no meaningful effect", "undecided", "supported"]
UNTESTABLE: Ruling = "not testable in this profile"
# A claim holds only if all of its expectations do, so it gets the first verdict in this list that any of them has.
PRECEDENCE: tuple[Ruling, ...] = ("contradicted", "no meaningful effect", UNTESTABLE, "undecided", "supported")
Arms = dict[str, list[Run]]


class Effect(Record):
    effect: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None


class CellEffect(Effect):
    cell: Cell


class Check(Effect):
    expected: Expectation
    quantity: str
    verdict: Ruling
    reason: str = ""
    provisional: bool = False
    cells: list[CellEffect]


class CheckedClaim(Record):
    title: str
    finding: str
    sweep: str
    profile: str
    seeds: int
    verdict: Ruling
    provisional: bool
    checks: list[Check]
    traps: list[Trap]


def check_claims(board: Scoreboard) -> list[CheckedClaim]:
    return [_check(board, claim) for claim in board.sweep.claims]


@dataclass(frozen=True)
class _Measurement:
    """The contrasts that test one expectation: one pooled over its cells, and one per cell."""

    expected: Expectation
    quantity: str
    pooled: Contrast | None = None
    cells: Sequence[Contrast] = ()
    untestable_reason: str = ""


def _check(board: Scoreboard, claim: Claim) -> CheckedClaim:
    """Test each of the claim's expectations, with Holm's correction across them."""
    sweep = board.sweep
    family = [_measure(board, expected) for expected in claim.expect]
    rulings = _rulings([(measurement.expected, measurement.pooled) for measurement in family])
    contradicting = _contradicting_cells(family)
    checks = [_to_check(measurement, rulings[n], contradicting.get(n)) for n, measurement in enumerate(family)]
    # Traps that concern a whole cell, such as a ceiling, are recorded under the baseline arm.
    arms = {"", sweep.baseline, *(arm for expected in claim.expect for arm in (expected.arm, expected.against))}
    return CheckedClaim(
        title=claim.title,
        finding=claim.finding,
        sweep=sweep.name,
        profile=sweep.profile,
        seeds=len(sweep.seeds),
        verdict=min((check.verdict for check in checks), key=PRECEDENCE.index),
        provisional=any(check.provisional for check in checks),
        checks=checks,
        traps=[trap for trap in sweep.traps if trap.arm in arms],
    )


def _measure(board: Scoreboard, expected: Expectation) -> _Measurement:
    """The mean effect over the cells that match `where`, minus the mean effect over those for `minus`, if it is set."""
    quantity = expected.quantity(board.sweep.criterion.metric)
    if (reason := expected.untestable.get(board.sweep.profile)) is not None:
        return _Measurement(expected, quantity, untestable_reason=reason)
    all_cells = by_arm(board.runs(quantity))
    parts: list[Weighted] = []
    cells: list[Contrast] = []
    for sign, place in zip((1, -1), _places(expected), strict=False):
        if not (arm_pairs := _pairs(expected, all_cells, place)):
            where = f" with {cell_label(place)}" if place else ""
            return _Measurement(expected, quantity, untestable_reason=f"These arms were not run{where}.")
        parts += [
            (sign * side / len(arm_pairs), runs) for pair in arm_pairs for side, runs in zip((1, -1), pair, strict=True)
        ]
        cells += [difference(*pair) for pair in arm_pairs]
    return _Measurement(expected, quantity, Contrast(parts), cells)


def _to_check(measurement: _Measurement, ruling: Ruling, contradicting_cell: Cell | None) -> Check:
    fields: dict[str, object] = {"expected": measurement.expected, "quantity": measurement.quantity, "verdict": ruling}
    fields["cells"] = [CellEffect(cell=_cell(contrast), **contrast.summary()) for contrast in measurement.cells]
    if measurement.pooled is None:
        return Check.model_validate(fields | {"verdict": UNTESTABLE, "reason": measurement.untestable_reason})
    if contradicting_cell is not None and ruling != "contradicted":
        fields |= {"verdict": "contradicted", "reason": f"It does not hold for {cell_label(contradicting_cell)}."}
    return Check.model_validate(fields | {"provisional": measurement.pooled.provisional} | measurement.pooled.summary())


def _rulings(family: Sequence[tuple[Expectation, Contrast | None]]) -> list[Ruling]:
    estimates = [contrast.estimate if contrast else None for _, contrast in family]
    adjusted = statistics.corrected(estimates, (expected.margin for expected, _ in family))
    return [
        _ruling(expected, estimate, *(p is not None and p < ALPHA for p in p_values))
        for (expected, _), estimate, p_values in zip(family, estimates, adjusted, strict=True)
    ]


def _ruling(expected: Expectation, estimate: Estimate | None, differs: bool, is_equivalent: bool) -> Ruling:
    if is_equivalent:
        return "supported" if expected.direction == "same" else "no meaningful effect"
    if not differs or estimate is None:
        return "undecided"
    low, high = estimate.interval
    if expected.direction == "same":  # A nonzero effect may still be too small to matter.
        return "contradicted" if max(low, -high) > (expected.margin or 0) else "undecided"
    return "supported" if (low > 0) == (expected.direction == "higher") else "contradicted"


def _contradicting_cells(family: list[_Measurement]) -> dict[int, Cell]:
    """Map the index of each expectation to its first cell that contradicts it. The mean over cells could hide that.

    Every cell is another chance to contradict the claim, so Holm's correction covers all the cells and expectations.
    """
    cells = [
        (n, cell)
        for n, measurement in enumerate(family)
        if len(measurement.cells) > 1 and not measurement.expected.minus
        for cell in measurement.cells
    ]
    tests = [*((family[n].expected, cell) for n, cell in cells), *((each.expected, each.pooled) for each in family)]
    rulings = zip(cells, _rulings(tests), strict=False)
    return dict(reversed([(n, _cell(cell)) for (n, cell), ruling in rulings if ruling == "contradicted"]))


def _cell(contrast: Contrast) -> Cell:
    return contrast.parts[0][1][0].variant.cell


def _places(expected: Expectation) -> list[Place]:
    return [expected.where, expected.where | expected.minus] if expected.minus else [expected.where]


def _pairs(expected: Expectation, cells: list[Arms], place: Place) -> list[tuple[list[Run], list[Run]]]:
    return [
        (arm_runs, baseline_runs)
        for arms in cells
        if (arm_runs := arms.get(expected.arm)) and (baseline_runs := arms.get(expected.against or ""))
        if all(show(arm_runs[0].variant.cell.get(key)) == show(value) for key, value in place.items())
    ]
