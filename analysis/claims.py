"""Whether the runs bear out what a sweep expected."""

from collections.abc import Sequence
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


def _check(board: Scoreboard, claim: Claim) -> CheckedClaim:
    """Holm's correction runs over the claim's expectations."""
    sweep = board.sweep
    quantities = [each.quantity(sweep.criterion.metric) for each in claim.expect]
    cells = [by_arm(board.runs(quantity)) for quantity in quantities]
    contrasts = [
        None if sweep.profile in each.untestable else _contrast(each, own)
        for each, own in zip(claim.expect, cells, strict=True)
    ]
    apart = [
        [difference(*pair) for place in _places(each) for pair in _pairs(each, own, place)] if contrast else []
        for each, own, contrast in zip(claim.expect, cells, contrasts, strict=True)
    ]
    rulings, contrary = _rulings(claim.expect, contrasts), _contrary_cells(claim.expect, contrasts, apart)
    checks = []
    for n, (expected, contrast) in enumerate(zip(claim.expect, contrasts, strict=True)):
        if contrast is None:
            reason = expected.untestable.get(sweep.profile) or _missing(expected, cells[n])
            checks.append(Check(expected=expected, quantity=quantities[n], verdict=UNTESTABLE, reason=reason, cells=[]))
            continue
        facts: dict[str, object] = {"expected": expected, "quantity": quantities[n], "verdict": rulings[n]}
        if n in contrary and rulings[n] != "contradicted":
            facts |= {"verdict": "contradicted", "reason": f"It does not hold for {cell_label(contrary[n])}."}
        effects = [CellEffect(cell=_cell(each), **each.summary()) for each in apart[n]]
        facts |= {"provisional": contrast.provisional, "cells": effects}
        checks.append(Check.model_validate(facts | contrast.summary()))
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


def _rulings(family: Sequence[Expectation], contrasts: Sequence[Contrast | None]) -> list[Ruling]:
    estimates = [each.estimate if each else None for each in contrasts]
    adjusted = statistics.corrected(estimates, (each.margin for each in family))
    return [
        _ruling(expected, estimate, *(p is not None and p < ALPHA for p in both))
        for expected, estimate, both in zip(family, estimates, adjusted, strict=True)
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


def _contrary_cells(
    family: list[Expectation], contrasts: list[Contrast | None], apart: list[list[Contrast]]
) -> dict[int, Cell]:
    """By expectation, a cell that goes the other way, which their mean could hide.

    Each is one more chance to contradict the claim, so the correction runs over them all and its expectations.
    """
    pooled = [(n, each) for n, own in enumerate(apart) if len(own) > 1 and not family[n].minus for each in own]
    rulings = _rulings([*(family[n] for n, _ in pooled), *family], [*(each for _, each in pooled), *contrasts])
    found = [(n, _cell(each)) for (n, each), ruling in zip(pooled, rulings, strict=False) if ruling == "contradicted"]
    return dict(reversed(found))


def _cell(contrast: Contrast) -> Cell:
    return contrast.parts[0][1][0].variant.cell


def _missing(expected: Expectation, cells: list[Arms]) -> str:
    place = next(each for each in _places(expected) if not _pairs(expected, cells, each))
    return f"These arms were not run{f' with {cell_label(place)}' if place else ''}."


def _contrast(expected: Expectation, cells: list[Arms]) -> Contrast | None:
    """The mean effect over the cells of the first place, minus that of any second."""
    parts: list[Weighted] = []
    for sign, place in zip((1, -1), _places(expected), strict=False):
        if not (found := _pairs(expected, cells, place)):
            return None
        parts += [(sign * side / len(found), runs) for pair in found for side, runs in zip((1, -1), pair, strict=True)]
    return Contrast(parts)


def _places(expected: Expectation) -> list[Place]:
    return [expected.where, expected.where | expected.minus] if expected.minus else [expected.where]


def _pairs(expected: Expectation, cells: list[Arms], place: Place) -> list[tuple[list[Run], list[Run]]]:
    return [
        (own, theirs)
        for arms in cells
        if (own := arms.get(expected.arm)) and (theirs := arms.get(expected.against or ""))
        if all(show(own[0].variant.cell.get(key)) == show(value) for key, value in place.items())
    ]
