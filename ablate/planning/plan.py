"""From a spec to the runs that answer it. Planning writes nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ablate import machine
from ablate.errors import InputError, unknown
from ablate.planning.job import Job
from ablate.planning.setups import Setup, SetupBuilder, described, differences
from ablate.planning.traps import foreseen_traps, inert, redundant
from ablate.records import metrics
from ablate.records.manifest import Cell, Manifest, Search, Trap, Variant, cell_label, few_seeds
from ablate.spec.overrides import refuse_erasure
from ablate.spec.settings import Layer
from ablate.spec.spec import NOISE_SEEDS, Spec


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    setups: dict[str, Setup]
    """By run id."""
    jobs: dict[str, Job]
    """By run id, in the order in which they start."""

    def amended(self, **more: list[Any]) -> "Plan":
        """With more `notes` or `traps`."""
        lists = {name: [*getattr(self.manifest, name), *items] for name, items in more.items()}
        return replace(self, manifest=self.manifest.model_copy(update=lists))


def make_plan(spec: Spec, has_gpus: bool | None = None) -> Plan:
    """`has_gpus` decides what `train.device: auto` means. By default this machine does."""
    builder = SetupBuilder(spec, bool(machine.gpus()) if has_gpus is None else has_gpus)
    stacks = [(cell, *arm.layers) for _, cell in spec.cells for arm in spec.arms.values()]
    refuse_erasure(
        spec, [builder.draft(*each) for each in stacks], [builder.draft(*each, spec.overrides) for each in stacks]
    )
    entries: list[tuple[Setup, dict[str, Any]]] = []
    traps = few_seeds(len(spec.seeds)) if len(spec.arms) > 1 else []
    cells: list[list[Setup]] = []
    for cell, layer in spec.cells:
        arms = {arm: builder.setup(arm, cell, layer, *_chosen(spec, arm, cell)) for arm in spec.arms}
        cells.append(list(arms.values()))
        for name, setup in arms.items():
            _check_same_evaluation(setup, arms[spec.baseline], spec)
            _check_metric(setup, spec)
            entries.append((setup, _relation(spec, setup, arms[spec.arms[name].against or spec.baseline])))
        found = foreseen_traps(spec, arms, layer)
        traps += [Trap(kind=kind, arm=arm, cell=cell, message=message) for arm, kind, message in found]
    _check_cells_differ(cells, spec)
    notes = [*spec.design.notes, *(note for setup, _ in entries for note in _notes(setup))]
    about = {"traps": traps, "notes": list(dict.fromkeys(notes)), "searches": spec.searches, "pilot": spec.pilot}
    return assemble(spec, entries, spec.seeds, factors=spec.design.factors, claims=spec.claims, **about)


def assemble(spec: Spec, entries: Sequence[tuple[Setup, dict[str, Any]]], seeds: Sequence[int], **about: Any) -> Plan:
    """Each entry is a setup and the other fields of its `Variant`. `about` holds those of the `Manifest`."""
    variants: list[Variant] = []
    setups: dict[str, Setup] = {}
    jobs: dict[str, Job] = {}
    for setup, fields in entries:
        own = {job.run_id: job for job in map(setup.job, fields.get("seeds") or seeds)}
        facts = {"arm": setup.arm, "cell": setup.cell, "config": described(setup.config), "run_ids": list(own)}
        variants.append(Variant.model_validate(facts | {"evaluation_steps": setup.config.evaluation_steps()} | fields))
        setups |= dict.fromkeys(own, setup)
        jobs |= own
    asked = {name: getattr(spec, name) for name in ("name", "question", "command", "criterion", "baseline")}
    found = {"profile": spec.profile.name, "seeds": list(seeds), "variants": variants}
    manifest = Manifest.model_validate(asked | found | about)
    return Plan(manifest, setups, {run_id: jobs[run_id] for _, _, run_id in manifest.runs()})


def _search_for(spec: Spec, arm: str, cell: Cell) -> Search | None:
    """A control has the baseline's settings."""
    owner = arm if spec.arms[arm].role == "arm" else spec.baseline
    return next((each for each in spec.searches if (each.arm, each.cell) == (owner, cell)), None)


def _chosen(spec: Spec, arm: str, cell: Cell) -> list[Layer]:
    if not spec.space or not (search := _search_for(spec, arm, cell)):
        return []
    return [spec.layer(spec.space.settings(search.trials[search.best].settings))]


def _relation(spec: Spec, setup: Setup, against: Setup) -> dict[str, Any]:
    arm = spec.arms[setup.arm]
    return {
        "differences": differences(setup, against),
        "seeds": [NOISE_SEEDS + seed for seed in spec.seeds] if arm.role == "noise" else None,
        "against": arm.against,
        "role": arm.role,
        "factors": arm.factors,
        "redundant": list(redundant(setup)),
        "inert": list(inert(setup)),
        "tuned": list(spec.space.dimensions) if spec.space and _search_for(spec, setup.arm, setup.cell) else [],
    }


def _check_same_evaluation(setup: Setup, baseline: Setup, spec: Spec) -> None:
    for key in type(setup.config.eval).model_fields:
        if getattr(setup.config.eval, key) != getattr(baseline.config.eval, key):
            setter = setup if any(f"eval.{key}" in each.settings for each in spec.arms[setup.arm].layers) else baseline
            raise InputError(
                f"arms {baseline.arm} and {setup.arm} would be evaluated differently. Set this under base or across.",
                setter.draft.origin(f"eval.{key}"),
            )
    if any(
        setup.ingredients["data"].get(key) != baseline.ingredients["data"].get(key) for key in ("eval", "eval columns")
    ):
        raise InputError(
            f"arms {baseline.arm} and {setup.arm} would be evaluated on different problems. Set one data.eval in base.",
            spec.entries["arms"].origin,
        )


def _check_metric(setup: Setup, spec: Spec) -> None:
    scores = [*metrics.EVALUATION, *(f"pass@{k}" for k in metrics.pass_at_ks(setup.config.eval.samples))]
    sets = [f"eval/{name}" for name in setup.dataset.eval] if len(setup.dataset.eval) > 1 else []
    prefixes = ["eval", *sets, *(["validation"] if setup.dataset.validation else [])]
    recorded = [*(f"{prefix}/{score}" for prefix in prefixes for score in scores), *metrics.TRAINING]
    recorded += [f"rewards/{reward.label}" for reward in setup.config.rewards] if len(setup.config.rewards) > 1 else []
    claimed = [("claims", each.metric) for claim in spec.claims for each in claim.expect if each.metric]
    for key, metric in [("metric", spec.criterion.metric), *claimed]:
        if metric not in recorded:
            raise InputError(unknown("metric", metric, recorded), spec.entries[key].origin)


def _check_cells_differ(cells: list[list[Setup]], spec: Spec) -> None:
    seen: dict[str, Cell] = {}
    for setups in cells:
        cell = setups[0].cell
        if (first := seen.setdefault(repr([setup.ingredients for setup in setups]), cell)) is not cell:
            raise InputError(
                f"the cells {cell_label(first)} and {cell_label(cell)} would be the same runs under two names. Does "
                "base or an arm set what tells them apart, such as model.path? To vary your own models, list them "
                "here under model.path.",
                spec.entries["across"].origin,
            )


def _notes(setup: Setup) -> Iterator[str]:
    yield from setup.dataset.notes
    train, judges = setup.config.train, setup.config.eval.rewards
    if len(judges) > 1 and "eval.rewards" not in setup.draft.settings:
        names = " and ".join(reward.label for reward in judges)
        yield f"eval/accuracy is the weighted sum of {names}. To evaluate with fewer, set eval.rewards."
    if train.warmup > train.steps:
        yield f"train.warmup ({train.warmup}) is longer than train.steps ({train.steps}), so train.lr is never reached."
