"""Builds the list of runs for a sweep spec. Planning writes nothing to disk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ablate import machine
from ablate.errors import InputError, unknown
from ablate.planning.job import Job
from ablate.planning.setups import Setup, SetupBuilder, differences, flat_config
from ablate.planning.traps import inert, planning_traps, redundant
from ablate.records import metrics
from ablate.records.manifest import Cell, Manifest, Search, Trap, Variant, cell_label, few_seeds
from ablate.run_ids.history import FileReader, file_readers
from ablate.spec.overrides import check_overrides_keep_differences
from ablate.spec.settings import Layer
from ablate.spec.spec import NOISE_SEEDS, Spec


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    setups: dict[str, Setup]
    """The setup of each run, by run id."""
    jobs: dict[str, Job]
    """The job of each run, by run id, in launch order."""
    readers: tuple[FileReader, ...] = ()
    """The user's code in every arm, including arms that share their runs with another."""

    def amended(self, **additions: list[Any]) -> "Plan":
        """Return a copy with extra `notes` or `traps` in its manifest."""
        lists = {name: [*getattr(self.manifest, name), *items] for name, items in additions.items()}
        return replace(self, manifest=self.manifest.model_copy(update=lists))


def make_plan(spec: Spec, has_gpus: bool | None = None) -> Plan:
    """`has_gpus` resolves `train.device: auto`. It defaults to whether this machine has GPUs."""
    builder = SetupBuilder(spec, bool(machine.gpus()) if has_gpus is None else has_gpus)
    layer_stacks = [(cell, *arm.layers) for _, cell in spec.cells for arm in spec.arms.values()]
    check_overrides_keep_differences(
        spec,
        [builder.draft(*layers) for layers in layer_stacks],
        [builder.draft(*layers, spec.overrides) for layers in layer_stacks],
    )
    entries: list[tuple[Setup, dict[str, Any]]] = []
    traps = few_seeds(len(spec.seeds)) if len(spec.arms) > 1 else []
    cells: list[list[Setup]] = []
    for cell, layer in spec.cells:
        arms = {arm: builder.setup(arm, cell, layer, *_best_trial_layers(spec, arm, cell)) for arm in spec.arms}
        cells.append(list(arms.values()))
        for name, setup in arms.items():
            _check_same_evaluation(setup, arms[spec.baseline], spec)
            _check_metric(setup, spec)
            entries.append((setup, _variant_fields(spec, setup, arms[spec.arms[name].against or spec.baseline])))
        cell_traps = planning_traps(spec, arms, layer)
        traps += [Trap(kind=kind, arm=arm, cell=cell, message=message) for arm, kind, message in cell_traps]
    _check_cells_differ(cells, spec)
    notes = [*spec.design.notes, *(note for setup, _ in entries for note in _notes(setup))]
    manifest_fields = {
        "traps": traps,
        "notes": list(dict.fromkeys(notes)),
        "searches": spec.searches,
        "pilot": spec.pilot,
    }
    return assemble(spec, entries, spec.seeds, factors=spec.design.factors, claims=spec.claims, **manifest_fields)


def assemble(
    spec: Spec, entries: Sequence[tuple[Setup, dict[str, Any]]], seeds: Sequence[int], **manifest_fields: Any
) -> Plan:
    """Build a plan. Each entry pairs a setup with the remaining fields of its `Variant`."""
    variants: list[Variant] = []
    setups: dict[str, Setup] = {}
    jobs: dict[str, Job] = {}
    for setup, fields in entries:
        variant_jobs = {job.run_id: job for job in map(setup.job, fields.get("seeds") or seeds)}
        setup_fields = {
            "arm": setup.arm,
            "cell": setup.cell,
            "config": flat_config(setup.config),
            "run_ids": list(variant_jobs),
        }
        variants.append(
            Variant.model_validate(setup_fields | {"evaluation_steps": setup.config.evaluation_steps()} | fields)
        )
        setups |= dict.fromkeys(variant_jobs, setup)
        jobs |= variant_jobs
    spec_fields = {name: getattr(spec, name) for name in ("name", "question", "command", "criterion", "baseline")}
    plan_fields = {"profile": spec.profile.name, "seeds": list(seeds), "variants": variants}
    manifest = Manifest.model_validate(spec_fields | plan_fields | manifest_fields)
    readers = tuple(reader for setup, _ in entries for reader in file_readers(setup.config, setup.ingredients))
    return Plan(manifest, setups, {run_id: jobs[run_id] for _, _, run_id in manifest.runs()}, readers)


def _search_for(spec: Spec, arm: str, cell: Cell) -> Search | None:
    """Return the finished search for this arm and cell, if any. A control uses the baseline's search."""
    owner = arm if spec.arms[arm].role == "arm" else spec.baseline
    return next((search for search in spec.searches if (search.arm, search.cell) == (owner, cell)), None)


def _best_trial_layers(spec: Spec, arm: str, cell: Cell) -> list[Layer]:
    if not spec.space or not (search := _search_for(spec, arm, cell)):
        return []
    return [spec.layer(spec.space.settings(search.trials[search.best].settings))]


def _variant_fields(spec: Spec, setup: Setup, against: Setup) -> dict[str, Any]:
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
            setter = (
                setup if any(f"eval.{key}" in layer.settings for layer in spec.arms[setup.arm].layers) else baseline
            )
            raise InputError(
                f"arms {baseline.arm} and {setup.arm} would be evaluated differently. Set this key under base or "
                "across.",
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
    set_prefixes = [f"eval/{name}" for name in setup.dataset.eval] if len(setup.dataset.eval) > 1 else []
    prefixes = ["eval", *set_prefixes, *(["validation"] if setup.dataset.validation else [])]
    recorded = [*(f"{prefix}/{score}" for prefix in prefixes for score in scores), *metrics.TRAINING]
    recorded += [f"rewards/{reward.label}" for reward in setup.config.rewards] if len(setup.config.rewards) > 1 else []
    claim_metrics = [
        ("claims", expectation.metric) for claim in spec.claims for expectation in claim.expect if expectation.metric
    ]
    for key, metric in [("metric", spec.criterion.metric), *claim_metrics]:
        if metric not in recorded:
            raise InputError(unknown("metric", metric, recorded), spec.entries[key].origin)


def _check_cells_differ(cells: list[list[Setup]], spec: Spec) -> None:
    seen: dict[str, Cell] = {}
    for setups in cells:
        cell = setups[0].cell
        if (first := seen.setdefault(repr([setup.ingredients for setup in setups]), cell)) is not cell:
            raise InputError(
                f"the cells {cell_label(first)} and {cell_label(cell)} would have identical runs. Check whether base "
                "or an arm overrides the setting that distinguishes them, such as model.path. To compare your own "
                "models, list them under model.path in `across`.",
                spec.entries["across"].origin,
            )


def _notes(setup: Setup) -> Iterator[str]:
    yield from setup.dataset.notes
    train, eval_rewards = setup.config.train, setup.config.eval.rewards
    if len(eval_rewards) > 1 and "eval.rewards" not in setup.draft.settings:
        names = " and ".join(reward.label for reward in eval_rewards)
        yield f"eval/accuracy is the weighted sum of {names}. To evaluate with fewer rewards, set eval.rewards."
    if train.warmup > train.steps:
        yield f"train.warmup ({train.warmup}) is longer than train.steps ({train.steps}), so train.lr is never reached."
