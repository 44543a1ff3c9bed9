"""How many seeds a sweep has: what they can show, the pilot's rule, and seeds that were added after a look."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ablate.planning.plan import Plan, make_plan
from ablate.records import files
from ablate.records.manifest import REPORT_JSON, Manifest, Trap
from ablate.records.run_folder import RESULTS, RunFolder, stored_ids
from ablate.spec.spec import Spec


@dataclass(frozen=True)
class Reach:
    """What one comparison of the sweep can show."""

    spread: float
    spread_from: str
    seeds: int
    detectable_effect: float
    chance_with_no_effect: float
    chance_at_the_margin: float | None
    chance_at_twice_the_margin: float | None


def reach(manifest: Manifest, out: Path, stated: float | None) -> Reach | None:
    """A stated spread comes before that of the cached runs."""
    seeds, margin = len(manifest.seeds), manifest.criterion.margin
    if seeds < 2 or not manifest.tests() or not (spread := stated or _spread(manifest, out)):
        return None
    from ablate.analysis.power import Outlook

    outlook = Outlook(spread, margin, manifest.tests(), manifest.criterion.paired)
    none, once, twice = (float(outlook.chance(times * (margin or 0), seeds)) for times in range(3))
    source = "the sweep file" if stated else "the cached runs"
    return Reach(spread, source, seeds, outlook.detectable(seeds), none, margin and once, margin and twice)


def after_pilot(spec: Spec, plan: Plan, out: Path, has_gpus: bool | None) -> Plan | None:
    """The final plan, once the pilot's runs have ended. It depends on them alone, so it never changes again."""
    if spec.pilot is None or any(RunFolder(out, run_id).outcome().status not in RESULTS for run_id in plan.jobs):
        return None
    from ablate.analysis.power import Outlook, final_seeds, pilot_widening

    criterion, variants, spread = spec.criterion, plan.manifest.variants, _spread(plan.manifest, out) or 0
    groups = max(1, len({each.run_ids[0] for each in variants}) - len(spec.cells) * criterion.paired)
    widening = pilot_widening(groups * (spec.pilot.pilot - 1)) if spec.pilot.max > spec.pilot.pilot else 1.0
    outlook = Outlook(spread * widening, criterion.margin, max(1, plan.manifest.tests()), criterion.paired)
    count = final_seeds(outlook, spec.pilot.pilot, spec.pilot.max)
    note = (
        f"The pilot of {spec.pilot.pilot} seeds had a spread of {spread:.3g}, which fixed the count at {count}"
        f"{', the most allowed' * (count == spec.pilot.max)}. Intervals are {widening - 1:.0%} wider to pay for that."
    )
    final = make_plan(replace(spec, seeds=tuple(range(count))), has_gpus).amended(notes=[note])
    return replace(final, manifest=final.manifest.model_copy(update={"widening": widening}))


def added_seeds(manifest: Manifest, out: Path) -> list[Trap]:
    """Judged by the sweep's last report, for as long as some of its runs are still in use."""
    try:
        seen = files.read_json(out / manifest.name / REPORT_JSON)
    except ValueError:  # A report is made from the runs, so a damaged one is simply replaced.
        return []
    if not seen or {run["id"] for run in seen["runs"]}.isdisjoint(run_id for *_, run_id in manifest.runs()):
        return []
    earlier = [Trap.model_validate(trap) for trap in seen["traps"] if trap["kind"] == "seeds_added"]
    rule = {"pilot": manifest.pilot and manifest.pilot.model_dump(), **manifest.criterion.model_dump()}
    is_declared = manifest.pilot and all(seen[key] == value for key, value in rule.items())
    is_new = not is_declared and not set(manifest.seeds) <= set(seen["seeds"])
    if not is_new or all(each["effect"] is None for each in seen["comparisons"]):
        return earlier
    message = (
        f"Seeds were added after the result with {len(seen['seeds'])} had been reported. Adding them until a verdict "
        "appears makes a false one likelier than 5%. Confirm it on a list of fresh seeds, or declare a pilot next time."
    )
    trap = Trap(kind="seeds_added", arm="", cell={}, message=message)
    return earlier if trap in earlier else [*earlier, trap]


def _spread(manifest: Manifest, out: Path) -> float | None:
    if stored_ids(out).isdisjoint(run_id for *_, run_id in manifest.runs()):
        return None
    from ablate.analysis.contrasts import difference
    from ablate.analysis.power import pooled_spread
    from ablate.analysis.runs import by_arm, load_runs, pairs

    runs = load_runs(manifest, out)
    if manifest.criterion.paired:
        compared = [each.terms for pair in pairs(runs, manifest.baseline) if (each := difference(*pair)).is_paired]
        return pooled_spread([(a - b) / math.sqrt(2) for a, b in zip(x, y, strict=True)] for (_, x), (_, y) in compared)
    arms = {own[0].id: own for cell in by_arm(runs) for own in cell.values()}  # Identical arms share their runs.
    return pooled_spread([run.score for run in own if run.score is not None] for own in arms.values())
