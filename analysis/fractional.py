"""Main effects of a fractional factorial by least squares, and what that fit leaves unexplained."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from ablate.analysis.contrasts import SCORE, Score
from ablate.analysis.runs import Run, by_cell
from ablate.analysis.statistics import Estimate, rounding_tolerance
from ablate.records.manifest import Cell, Manifest, Record

ASSUMPTION = "that no three factors interact"
CONFIRMING_SEEDS = 6


class Residual(Record):
    arm: str
    seed: int | str
    score: float
    residual: float


class Alias(Record):
    """Effects that the design cannot tell apart. Each is a list of the factors that interact."""

    effects: list[list[str]]
    effect: float | None
    """Their sum, on the scale of a main effect."""


class Fit(Record):
    cell: Cell
    spread: float | None
    """The standard deviation of the residuals. It includes any interactions."""
    residuals: list[Residual]
    aliases: list[Alias]


@dataclass(frozen=True)
class _Regression:
    runs: list[Run]
    scores: NDArray[np.float64]
    residuals: NDArray[np.float64]
    spread: float
    estimates: list[Estimate]


def main_effects(manifest: Manifest, runs: list[Run], score: Score = SCORE) -> list[Estimate | None]:
    """One estimate for each of `changes`."""
    regressions = (_regress(manifest.factors, cell_runs, score) for cell_runs in by_cell(runs))
    return [fit.estimates[n] if fit else None for fit in regressions for n in range(len(manifest.factors))]


def fits(manifest: Manifest, runs: list[Run]) -> list[Fit]:
    results = []
    for cell_runs in by_cell(runs) if manifest.fractional else ():
        fit = _regress(manifest.factors, cell_runs, SCORE)
        residuals = [
            Residual(arm=run.variant.arm, seed=run.seed, score=score, residual=residual)
            for run, score, residual in (zip(fit.runs, fit.scores, fit.residuals, strict=True) if fit else ())
        ]
        aliases = _aliases(manifest.factors, cell_runs)
        results.append(
            Fit(cell=cell_runs[0].variant.cell, spread=fit and fit.spread, residuals=residuals, aliases=aliases)
        )
    return results


def confirming_sweep(manifest: Manifest, gains: dict[str, float], helping: list[str]) -> str:
    """A sweep that tests the chosen recipe on fresh seeds. `gains` holds each factor's estimate, averaged over cells.

    The recipe is the factors that help. Failing that, it is those estimated to gain, or else the least harmful one.
    """
    if not manifest.template or not gains:
        return ""
    chosen = helping or [name for name, gain in gains.items() if gain > 0] or [max(gains, key=gains.__getitem__)]
    first_seed = 1 + max(seed for _, seed, _ in manifest.runs())
    seeds = list(range(first_seed, first_seed + CONFIRMING_SEEDS))
    return manifest.template.text(
        f"{manifest.name[:90]}-confirm", {manifest.baseline: [], "+".join(chosen): chosen}, seeds
    )


def _regress(factors: list[str], cell_runs: list[Run], score: Score) -> _Regression | None:
    """With every run present the columns are orthogonal, and an effect is the mean with a factor minus that without."""
    runs = [run for run in cell_runs if score(run) is not None]
    if (freedom := len(runs) - len(factors) - 1) < 1:
        return None
    design = np.column_stack([np.ones(len(runs)), *(_signs(runs, (factor,)) for factor in factors)])
    scores = np.array([score(run) for run in runs], dtype=float)
    coefficients, _, rank, _ = np.linalg.lstsq(design, scores, rcond=None)
    residuals = scores - design @ coefficients
    spread = float(np.sqrt(residuals @ residuals / freedom))
    if rank <= len(factors) or spread <= rounding_tolerance(scores.tolist()):
        return None
    errors = spread * np.sqrt(np.linalg.inv(design.T @ design).diagonal())
    assumption = ASSUMPTION if len({run.variant.arm for run in cell_runs}) < 2 ** len(factors) else ""
    estimates = [
        Estimate(2 * float(x), 2 * float(e), freedom, assumption) for x, e in zip(coefficients, errors, strict=True)
    ]
    return _Regression(runs, scores, residuals, spread, estimates[1:])


def _aliases(factors: list[str], runs: list[Run]) -> list[Alias]:
    """Group the main effects and the interactions of two and three factors that have the same column."""
    groups: dict[tuple[float, ...], list[list[str]]] = {}
    for names in (names for order in (1, 2, 3) for names in combinations(factors, order)):
        groups.setdefault(tuple(_signs(runs, names)), []).append(list(names))
    scores = np.array([run.score for run in runs], dtype=float)
    return [
        Alias(effects=effects, effect=None if np.isnan(scores).any() else 2 * float(np.mean(scores * signs)))
        for signs, effects in groups.items()
        if len(effects[0]) < 3
    ]


def _signs(runs: list[Run], names: tuple[str, ...]) -> NDArray[np.float64]:
    return np.array([(-1.0) ** sum(name not in run.variant.factors for name in names) for run in runs])
