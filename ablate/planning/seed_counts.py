"""Seed counts: the power that they give, the count that a pilot selects, and seeds added after a report."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ablate.planning.plan import Plan, make_plan
from ablate.records import files
from ablate.records.manifest import REPORT_JSON, Manifest, Trap
from ablate.records.run_folder import RESULTS, RunFolder, stored_ids
from ablate.spec.spec import Spec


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


def estimate_power(manifest: Manifest, out: Path, stated_spread: float | None) -> PowerEstimate | None:
    """Estimate the power from the `spread` stated in the sweep file, or else from the spread of the cached runs."""
    seeds, margin = len(manifest.seeds), manifest.criterion.margin
    if seeds < 2 or not manifest.tests() or not (spread := stated_spread or _spread(manifest, out)):
        return None
    from ablate.analysis.power import PowerModel

    power_model = PowerModel(spread, margin, manifest.tests(), manifest.criterion.paired)
    at_zero, at_margin, at_twice_margin = (
        float(power_model.chance(multiple * (margin or 0), seeds)) for multiple in range(3)
    )
    source = "the sweep file" if stated_spread else "the cached runs"
    return PowerEstimate(
        spread, source, seeds, power_model.detectable(seeds), at_zero, margin and at_margin, margin and at_twice_margin
    )


def after_pilot(spec: Spec, plan: Plan, out: Path, has_gpus: bool | None) -> Plan | None:
    """Return the final plan once the pilot's runs have ended. It depends only on those runs, so it never changes."""
    if spec.pilot is None or any(RunFolder(out, run_id).outcome().status not in RESULTS for run_id in plan.jobs):
        return None
    from ablate.analysis.power import PowerModel, final_seeds, pilot_widening

    criterion, variants, spread = spec.criterion, plan.manifest.variants, _spread(plan.manifest, out) or 0
    groups = max(1, len({variant.run_ids[0] for variant in variants}) - len(spec.cells) * criterion.paired)
    widening = pilot_widening(groups * (spec.pilot.pilot - 1)) if spec.pilot.max > spec.pilot.pilot else 1.0
    power_model = PowerModel(spread * widening, criterion.margin, max(1, plan.manifest.tests()), criterion.paired)
    count = final_seeds(power_model, spec.pilot.pilot, spec.pilot.max)
    note = (
        f"The pilot of {spec.pilot.pilot} seeds had a standard deviation of {spread:.3g}, which set the seed count to "
        f"{count}{', the maximum' * (count == spec.pilot.max)}. Confidence intervals are {widening - 1:.0%} wider to "
        "correct for choosing the count from the data."
    )
    final = make_plan(replace(spec, seeds=tuple(range(count))), has_gpus).amended(notes=[note])
    return replace(final, manifest=final.manifest.model_copy(update={"widening": widening}))


def added_seeds(manifest: Manifest, out: Path) -> list[Trap]:
    """Return traps for seeds added since the sweep's last report, if the sweep still shares runs with that report."""
    try:
        last_report = files.read_json(out / manifest.name / REPORT_JSON)
    except ValueError:  # A damaged report can be ignored, because it will be rebuilt from the runs.
        return []
    if not last_report or {run["id"] for run in last_report["runs"]}.isdisjoint(
        run_id for *_, run_id in manifest.runs()
    ):
        return []
    earlier_traps = [Trap.model_validate(trap) for trap in last_report["traps"] if trap["kind"] == "seeds_added"]
    rule = {"pilot": manifest.pilot and manifest.pilot.model_dump(), **manifest.criterion.model_dump()}
    has_same_pilot = manifest.pilot and all(last_report[key] == value for key, value in rule.items())
    has_new_seeds = not has_same_pilot and not set(manifest.seeds) <= set(last_report["seeds"])
    if not has_new_seeds or all(comparison["effect"] is None for comparison in last_report["comparisons"]):
        return earlier_traps
    message = (
        f"Seeds were added after the result with {len(last_report['seeds'])} had been reported. Adding seeds until a "
        "verdict appears raises the false positive rate above 5%. Confirm the verdict on a list of fresh seeds, or "
        "declare a pilot next time."
    )
    trap = Trap(kind="seeds_added", arm="", cell={}, message=message)
    return earlier_traps if trap in earlier_traps else [*earlier_traps, trap]


def _spread(manifest: Manifest, out: Path) -> float | None:
    if stored_ids(out).isdisjoint(run_id for *_, run_id in manifest.runs()):
        return None
    from ablate.analysis.contrasts import difference
    from ablate.analysis.power import pooled_spread
    from ablate.analysis.runs import by_arm, load_runs, pairs

    runs = load_runs(manifest, out)
    if manifest.criterion.paired:
        paired_terms = [
            contrast.terms for pair in pairs(runs, manifest.baseline) if (contrast := difference(*pair)).is_paired
        ]
        return pooled_spread(
            [(a - b) / math.sqrt(2) for a, b in zip(x, y, strict=True)] for (_, x), (_, y) in paired_terms
        )
    arms = {
        arm_runs[0].id: arm_runs for cell in by_arm(runs) for arm_runs in cell.values()
    }  # Identical arms share their runs.
    return pooled_spread([run.score for run in arm_runs if run.score is not None] for arm_runs in arms.values())
