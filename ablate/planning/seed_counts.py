"""Seed counts that depend on results: a pilot's, each look's, and choices that the user made after a report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ablate.planning.plan import Plan, make_plan
from ablate.planning.power import measured_spreads
from ablate.records import files
from ablate.records.manifest import REPORT_JSON, Manifest, Trap, chosen_after
from ablate.records.run_folder import RESULTS, RunFolder
from ablate.spec.spec import Spec


def next_look(whole: Plan, current: Plan | None, out: Path) -> Plan | None:
    """The plan for the look after `current`, or None if that is unfinished or the last. `whole` has every seed."""
    manifest = whole.manifest
    if current is None:
        return whole.shortened([manifest.looks[0]] * len(manifest.variants))
    if len(current.manifest.seeds) == manifest.looks[-1] or not _has_ended(current, out):
        return None
    from ablate.analysis.loading import load_runs
    from ablate.analysis.sequential import next_seed_counts

    counts = next_seed_counts(current.manifest, load_runs(current.manifest, out))
    return whole.shortened(counts) if counts else None


def after_pilot(spec: Spec, plan: Plan, out: Path, has_gpus: bool | None) -> Plan | None:
    """Return the final plan once the pilot's runs have ended. It depends only on those runs, so it never changes."""
    if (pilot := spec.seeding.pilot) is None or not _has_ended(plan, out):
        return None
    from ablate.analysis.power import PowerModel, final_seeds, pilot_widening

    criterion, variants = spec.criterion, plan.manifest.variants
    spread = measured_spreads(plan.manifest, out).of(criterion) or 0
    groups = max(1, len({variant.run_ids[0] for variant in variants}) - len(spec.cells) * criterion.paired)
    widening = pilot_widening(groups * (pilot.pilot - 1)) if pilot.max > pilot.pilot else 1.0
    power_model = PowerModel(spread * widening, criterion.margin, max(1, plan.manifest.tests()), criterion.paired)
    count = final_seeds(power_model, pilot.pilot, pilot.max)
    note = (
        f"The pilot of {pilot.pilot} seeds had a standard deviation of {spread:.3g}, which set the seed count to "
        f"{count}{', the maximum' * (count == pilot.max)}. Confidence intervals are {widening - 1:.0%} wider to "
        "correct for choosing the count from the data."
    )
    final = make_plan(replace(spec, seeding=replace(spec.seeding, seeds=tuple(range(count)))), has_gpus).amended(
        notes=[note]
    )
    return replace(final, manifest=final.manifest.model_copy(update={"widening": widening}))


def later_choices(manifest: Manifest, out: Path) -> list[Trap]:
    """Traps for seeds added and criteria changed since the last report, if the sweep still shares runs with it."""
    try:
        last_report = files.read_json(out / manifest.name / REPORT_JSON)
    except ValueError:  # A damaged report can be ignored, because it will be rebuilt from the runs.
        return []
    if not last_report or {run["id"] for run in last_report["runs"]}.isdisjoint(
        run_id for *_, run_id in manifest.runs()
    ):
        return []
    traps = [Trap.model_validate(trap) for trap in last_report["traps"] if trap["kind"] in ("seeds_added", "post_hoc")]
    if all(each["effect"] is None for each in (*last_report["comparisons"], *last_report["main_effects"])):
        return traps
    changed = [key for key, value in manifest.criterion if last_report[key] != value]
    new_traps = [chosen_after(changed)] if changed else []
    if _has_new_seeds(manifest, last_report, is_same_criterion=not changed):
        message = (
            f"Seeds were added after the result with {len(last_report['seeds'])} had been reported. Adding seeds until "
            "a verdict appears raises the false positive rate above 5%. Confirm the verdict on a list of fresh seeds, "
            "or declare looks next time."
        )
        new_traps.append(Trap(kind="seeds_added", arm="", cell={}, message=message))
    return traps + [trap for trap in new_traps if trap not in traps]


def _has_new_seeds(manifest: Manifest, last_report: dict[str, Any], *, is_same_criterion: bool) -> bool:
    rule = manifest.model_dump(include={"pilot", "looks"})
    if is_same_criterion and any(value and last_report.get(key) == value for key, value in rule.items()):
        return False  # The sweep's own rule chose them.
    has_more_for_baseline = (manifest.baseline_seeds or 0) > (
        last_report.get("baseline_seeds") or len(last_report["seeds"])
    )
    return has_more_for_baseline or not set(manifest.seeds) <= set(last_report["seeds"])


def _has_ended(plan: Plan, out: Path) -> bool:
    return all(RunFolder(out, run_id).outcome().status in RESULTS for run_id in plan.jobs)
