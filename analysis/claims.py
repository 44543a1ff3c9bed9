"""Whether the runs bear out what a sweep expected."""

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
# A claim needs all of its parts, so it gets the first of these that any of them has.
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
class _Measured:
    """What the runs say to one expectation."""

    expected: Expectation
    quantity: str
    pooled: Contrast | None = None
    cells: Sequence[Contrast] = ()
    why_not: str = ""


def _check(board: Scoreboard, claim: Claim) -> CheckedClaim:
    """Holm's correction runs over the claim's expectations."""
    sweep = board.sweep
    family = [_measure(board, each) for each in claim.expect]
    rulings, contrary = _rulings([(each.expected, each.pooled) for each in family]), _contrary_cells(family)
    checks = [_checked(each, rulings[n], contrary.get(n)) for n, each in enumerate(family)]
    # The traps of a whole cell, such as a ceiling, are filed under the baseline.
    arms = {"", sweep.baseline, *(arm for each in claim.expect for arm in (each.arm, each.against))}
    return CheckedClaim(
        title=claim.title,
        finding=claim.finding,
        sweep=sweep.name,
        profile=sweep.profile,
        seeds=len(sweep.seeds),
        verdict=min((each.verdict for each in checks), key=PRECEDENCE.index),
        provisional=any(each.provisional for each in checks),
        checks=checks,
        traps=[trap for trap in sweep.traps if trap.arm in arms],
    )


def _measure(board: Scoreboard, expected: Expectation) -> _Measured:
    """The mean effect over the cells of the first place, minus that of any second."""
    quantity = expected.quantity(board.sweep.criterion.metric)
    if (reason := expected.untestable.get(board.sweep.profile)) is not None:
        return _Measured(expected, quantity, why_not=reason)
    all_cells = by_arm(board.runs(quantity))
    parts: list[Weighted] = []
    cells: list[Contrast] = []
    for sign, place in zip((1, -1), _places(expected), strict=False):
        if not (found := _pairs(expected, all_cells, place)):
            where = f" with {cell_label(place)}" if place else ""
            return _Measured(expected, quantity, why_not=f"These arms were not run{where}.")
        parts += [(sign * side / len(found), runs) for pair in found for side, runs in zip((1, -1), pair, strict=True)]
        cells += [difference(*pair) for pair in found]
    return _Measured(expected, quantity, Contrast(parts), cells)


def _checked(found: _Measured, ruling: Ruling, contrary: Cell | None) -> Check:
    facts: dict[str, object] = {"expected": found.expected, "quantity": found.quantity, "verdict": ruling}
    facts["cells"] = [CellEffect(cell=_cell(each), **each.summary()) for each in found.cells]
    if found.pooled is None:
        return Check.model_validate(facts | {"verdict": UNTESTABLE, "reason": found.why_not})
    if contrary is not None and ruling != "contradicted":
        facts |= {"verdict": "contradicted", "reason": f"It does not hold for {cell_label(contrary)}."}
    return Check.model_validate(facts | {"provisional": found.pooled.provisional} | found.pooled.summary())


def _rulings(family: Sequence[tuple[Expectation, Contrast | None]]) -> list[Ruling]:
    estimates = [contrast.estimate if contrast else None for _, contrast in family]
    adjusted = statistics.corrected(estimates, (expected.margin for expected, _ in family))
    return [
        _ruling(expected, estimate, *(p is not None and p < ALPHA for p in both))
        for (expected, _), estimate, both in zip(family, estimates, adjusted, strict=True)
    ]


def _ruling(expected: Expectation, found: Estimate | None, differs: bool, is_inside: bool) -> Ruling:
    if is_inside:
        return "supported" if expected.direction == "same" else "no meaningful effect"
    if not differs or found is None:
        return "undecided"
    low, high = found.interval
    if expected.direction == "same":  # An effect that is not 0 may still be too small to matter.
        return "contradicted" if max(low, -high) > (expected.margin or 0) else "undecided"
    return "supported" if (low > 0) == (expected.direction == "higher") else "contradicted"


def _contrary_cells(family: list[_Measured]) -> dict[int, Cell]:
    """By expectation, a cell that goes the other way, which their mean could hide.

    Each is one more chance to contradict the claim, so the correction runs over them all and its expectations.
    """
    means = [(n, each) for n, each in enumerate(family) if len(each.cells) > 1 and not each.expected.minus]
    cells = [(n, cell) for n, each in means for cell in each.cells]
    tests = [*((family[n].expected, cell) for n, cell in cells), *((each.expected, each.pooled) for each in family)]
    rulings = zip(cells, _rulings(tests), strict=False)
    return dict(reversed([(n, _cell(cell)) for (n, cell), ruling in rulings if ruling == "contradicted"]))


def _cell(contrast: Contrast) -> Cell:
    return contrast.parts[0][1][0].variant.cell


def _places(expected: Expectation) -> list[Place]:
    return [expected.where, expected.where | expected.minus] if expected.minus else [expected.where]


def _pairs(expected: Expectation, cells: list[Arms], place: Place) -> list[tuple[list[Run], list[Run]]]:
    return [
        (own, theirs)
        for arms in cells
        if (own := arms.get(expected.arm)) and (theirs := arms.get(expected.against or ""))
        if all(show(own[0].variant.cell.get(key)) == show(value) for key, value in place.items())
    ]
