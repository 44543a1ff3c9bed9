"""What each design would cost for the sweep's margin, and which one to use."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from ablate.analysis.power import PowerModel, fewest, holm_levels, verdict_chance
from ablate.analysis.sequential import levels_at
from ablate.analysis.statistics import Levels
from ablate.planning.plan import Plan
from ablate.planning.power import Spreads
from ablate.recipe.slot_table import conflict
from ablate.records.follow_up import ACCUMULATED
from ablate.records.manifest import Variant
from ablate.spec.designs import MAX_FACTORS, ROWS
from ablate.spec.seeding import CONFLICTS

MOST_SEEDS, MOST_LOOKS, FIRST_LOOK = 200, 5, 3
WORTH_AN_ASSUMPTION = 0.75  # A design that assumes more must cost at most this share of one that does not.


@dataclass(frozen=True)
class DesignCost:
    design: str
    setting: str
    """What to write in the sweep file."""
    runs: float
    """The expected number of whole runs."""
    most_runs: float
    hours: float | None = None
    caveat: str = ""
    recommended: bool = False


@dataclass(frozen=True)
class DesignCosts:
    spread: float
    spread_from: str
    options: list[DesignCost]


def design_costs(plan: Plan, measured: Spreads, hours_per_run: float | None) -> DesignCosts | None:
    """Each design is sized for an 80% chance of a verdict in each comparison, if the true effect is zero."""
    manifest, cells = plan.manifest, len(_baselines(plan))
    arms = len(manifest.factors) if manifest.fractional else len(manifest.variants) // cells - 1
    if not (margin := manifest.criterion.margin) or arms < 1:
        return None
    spreads = {
        "the sweep file": manifest.spread,
        "the cached runs": measured.over_seeds,
        "a guess: half the margin": margin / 2,
    }
    source, spread = next((source, spread) for source, spread in spreads.items() if spread)
    within_seeds = (not manifest.spread and measured.within_seeds) or spread
    sizer, in_use = _Sizer(arms, cells, manifest.tests(), margin, spread, within_seeds), _features(plan)

    def is_allowed(feature: str) -> bool:
        return not any(feature in pair and in_use & set(pair) for pair in CONFLICTS)

    options = [*sizer.fixed(), *(sizer.looks() if is_allowed("looks") else ())]
    options += sizer.shared_baseline() if is_allowed("baseline_seeds") and "factorial" not in in_use else ()
    if is_allowed("fractional") and _can_combine(plan):
        factors = len(manifest.factors) or arms
        options += replace(sizer, arms=factors, tests=factors * cells).fractional()
    best = min(options, key=lambda each: each.runs / (WORTH_AN_ASSUMPTION if each.caveat else 1), default=None)
    steps = _baselines(plan)[0].evaluation_steps[-1]  # 0 for a command, which cannot branch.
    plain = min((each for each in options if not each.caveat), key=lambda each: each.runs, default=None)
    if plain and is_allowed("branch_at") and steps > 1 and not plan.screens[0].left_out:
        branch_at = manifest.branch_at or steps // 2
        share, setting = 1 - branch_at / steps * arms / (arms + 1), f"{plain.setting}, branch_at: {branch_at}"
        caveat = f"tests only what the arms do after step {branch_at}"
        options.append(DesignCost("branch", setting, share * plain.runs, share * plain.most_runs, caveat=caveat))
    priced = [replace(x, hours=hours_per_run and hours_per_run * x.runs, recommended=x is best) for x in options]
    return DesignCosts(spread, source, priced)


@dataclass(frozen=True)
class _Sizer:
    """Each method yields its design, unless no size up to `MOST_SEEDS` is enough."""

    arms: int
    cells: int
    tests: int
    margin: float
    spread: float
    within_seeds: float

    def fixed(self) -> Iterator[DesignCost]:
        model = PowerModel(self.spread, self.margin, self.tests)
        if seeds := model.seeds_to_decide(0, FIRST_LOOK, MOST_SEEDS):
            runs = seeds * (self.arms + 1) * self.cells
            yield DesignCost("fixed seeds", f"seeds: {seeds}", runs, runs)

    def looks(self) -> Iterator[DesignCost]:
        def chances(most: int) -> dict[int, float]:
            """The chance of a verdict at each look by itself, which is a little less than that of one by then."""
            first = max(FIRST_LOOK, most // 3)
            looks = tuple(sorted({round(first * (most / first) ** (n / (MOST_LOOKS - 1))) for n in range(MOST_LOOKS)}))
            return {
                seeds: self._chance(self.within_seeds * math.sqrt(2 / seeds), self.arms * (seeds - 1), levels)
                for seeds, levels in zip(looks, levels_at(looks, self.tests), strict=True)
            }

        if most := fewest(lambda most: chances(most)[most], FIRST_LOOK + 1, MOST_SEEDS):
            runs, earlier, stopped = 0.0, 0, 0.0
            for seeds, chance in chances(most).items():
                runs += (seeds - earlier) * (self.arms * (1 - stopped) + 1 - stopped**self.arms)
                earlier, stopped = seeds, chance
            setting = f"seeds: {{looks: {list(chances(most))}}}"
            yield DesignCost("looks", setting, runs * self.cells, most * (self.arms + 1) * self.cells)

    def shared_baseline(self) -> Iterator[DesignCost]:
        def fewest_baseline_seeds(seeds: int) -> int | None:
            return fewest(
                lambda n: self._chance(self.spread * math.sqrt(1 / seeds + 1 / n), seeds + n - 2), seeds + 2, MOST_SEEDS
            )

        sizes = [(self.arms * seeds + n, seeds, n) for seeds in range(1, 17) if (n := fewest_baseline_seeds(seeds))]
        for runs, seeds, baseline_seeds in sorted(sizes)[:1]:
            setting, caveat = f"seeds: {seeds}, baseline_seeds: {baseline_seeds}", "assumes equal variance in all arms"
            yield DesignCost("shared baseline", setting, runs * self.cells, runs * self.cells, caveat=caveat)

    def fractional(self) -> Iterator[DesignCost]:
        def chance(seeds: int) -> float:
            return self._chance(2 * self.spread / math.sqrt(ROWS * seeds), ROWS * seeds - self.arms - 1)

        if 2 <= self.arms <= MAX_FACTORS and (seeds := fewest(chance, 1, MOST_SEEDS)):
            runs, caveat = ROWS * seeds * self.cells, "gives each change's mean effect over the others"
            yield DesignCost("fractional", f"design: {{fractional: [...]}}, seeds: {seeds}", runs, runs, caveat=caveat)

    def _chance(self, error: float, freedom: int, levels: Levels | None = None) -> float:
        return float(verdict_chance(0, error, freedom, self.margin, levels or holm_levels(self.tests)))


def _features(plan: Plan) -> set[str]:
    """What the sweep has, apart from its way of spending seeds, that rules out some designs."""
    manifest = plan.manifest
    features = {
        "factorial": manifest.factors and not manifest.fractional,
        "ladder": any(variant.against for variant in manifest.variants),
        "controls": any(variant.role != "arm" for variant in manifest.variants),
        "claims": manifest.claims,
        "tune": plan.searches,
    }
    return {name for name, is_present in features.items() if is_present}


def _baselines(plan: Plan) -> list[Variant]:
    """One for each cell."""
    return [variant for variant in plan.manifest.variants if variant.arm == plan.manifest.baseline]


def _can_combine(plan: Plan) -> bool:
    """Whether every arm changes something else than the others, and all their tricks fit in one recipe."""
    manifest, baseline, cells = plan.manifest, _baselines(plan)[0], len(_baselines(plan))
    if manifest.factors or any(variant.against for variant in manifest.variants):
        return manifest.fractional or len(manifest.variants) >= cells * 2 ** len(manifest.factors) > cells
    variants = [x for x in manifest.variants if x.role == "arm" and x.cell == baseline.cell and x.arm != baseline.arm]
    keys = [change.key for variant in variants for change in variant.differences if change.key not in ACCUMULATED]
    in_baseline, *in_arms = (plan.setups[x.run_ids[0]].draft.tricks().values() for x in (baseline, *variants))
    added = [trick for tricks in in_arms for trick in tricks if trick not in in_baseline]
    return len(set(keys)) == len(keys) and not any(conflict(*pair) for pair in combinations(added, 2))
