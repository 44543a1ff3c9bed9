"""The statistical power of a planned sweep."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ablate.records.manifest import Criterion, Manifest
from ablate.records.run_folder import stored_ids


class Spreads(NamedTuple):
    """Standard deviations of the score."""

    over_seeds: float | None = None
    within_seeds: float | None = None
    """That of the differences between runs that share a seed, divided by sqrt(2)."""

    def of(self, criterion: Criterion) -> float | None:
        return self.within_seeds if criterion.paired else self.over_seeds


@dataclass(frozen=True)
class PowerEstimate:
    """The statistical power of one comparison in the sweep."""

    spread: float
    spread_from: str
    seeds: int
    detectable_effect: float
    chance_with_no_effect: float
    chance_at_the_margin: float | None
    chance_at_twice_the_margin: float | None


def estimate_power(manifest: Manifest, measured: Spreads) -> PowerEstimate | None:
    """Estimate the power from the `spread` stated in the sweep file, or else from the spread of the cached runs."""
    seeds, margin = (manifest.looks or [len(manifest.seeds)])[-1], manifest.criterion.margin
    if not manifest.tests() or not (spread := manifest.spread or measured.of(manifest.criterion)):
        return None
    from ablate.analysis.power import detectable_effect, holm_levels, verdict_chance
    from ablate.analysis.sequential import levels_at
    from ablate.analysis.statistics import KNOWN_VARIANCE

    levels, baseline_seeds = holm_levels(manifest.tests()), manifest.baseline_seeds or seeds
    cell_variants = [variant for variant in manifest.variants if variant.cell == manifest.variants[0].cell]
    error = spread * math.sqrt(1 / seeds + 1 / baseline_seeds)
    freedom: float = seeds - 1 if manifest.criterion.paired else seeds + baseline_seeds - 2
    if manifest.fractional:
        runs = sum(len(variant.run_ids) for variant in cell_variants)
        error, freedom = 2 * spread / math.sqrt(runs), runs - len(manifest.factors) - 1
    elif manifest.looks:
        freedom *= max(1, sum(variant.role == "arm" for variant in cell_variants) - 1)
        levels = levels_at(tuple(manifest.looks), manifest.tests())[-1]
    elif seeds == 1 and manifest.spread:
        freedom = KNOWN_VARIANCE
    if not freedom:
        return None
    at_zero, at_margin, at_twice_margin = (
        float(verdict_chance(multiple * (margin or 0), error, freedom, margin, levels)) for multiple in range(3)
    )
    source, detectable = (
        "the sweep file" if manifest.spread else "the cached runs",
        detectable_effect(error, freedom, levels),
    )
    return PowerEstimate(spread, source, seeds, detectable, at_zero, margin and at_margin, margin and at_twice_margin)


def measured_spreads(manifest: Manifest, out: Path) -> Spreads:
    if stored_ids(out).isdisjoint(run_id for *_, run_id in manifest.runs()):
        return Spreads()
    from ablate.analysis.fractional import fits
    from ablate.analysis.loading import load_runs
    from ablate.analysis.runs import by_arm, pairs
    from ablate.analysis.statistics import pooled_spread

    runs = load_runs(manifest, out)
    if manifest.fractional:
        return Spreads(max(filter(None, (fit.spread for fit in fits(manifest, runs))), default=None))
    # Identical arms share their runs.
    arms = {arm_runs[0].id: arm_runs for cell in by_arm(runs) for arm_runs in cell.values()}
    differences = (
        [
            (run.score - other.score) / math.sqrt(2)
            for run, other in zip(*pair, strict=False)
            if run.seed == other.seed and run.score is not None and other.score is not None
        ]
        for pair in pairs(runs, manifest.baseline)
    )
    return Spreads(
        pooled_spread([run.score for run in arm_runs if run.score is not None] for arm_runs in arms.values()),
        pooled_spread(each for each in differences if any(each)),
    )
