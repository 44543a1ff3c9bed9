"""Builds the list of runs for a sweep spec. Planning writes nothing to disk."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ablate import machine
from ablate.model_size import size_of
from ablate.planning.candidates import Screen, screen_of
from ablate.planning.checks import (
    check_cells_differ,
    check_command_sweep,
    check_factors_combine,
    check_metric,
    check_same_evaluation,
)
from ablate.planning.examples import objective_fields
from ablate.planning.job import AnyJob, Job
from ablate.planning.optimizer_traps import borrowed_rate_notes
from ablate.planning.setups import AnySetup, Setup, SetupBuilder, differences, flat_config
from ablate.planning.stage_runs import StageJobs, stage_jobs, stage_notes, stage_variants
from ablate.planning.stages import ancestors, root_path
from ablate.planning.traps import planning_traps
from ablate.planning.trick_traps import inert, redundant
from ablate.recipe.slots import OffPolicy, slots_of
from ablate.recipe.trick import Trick
from ablate.records.manifest import Cell, Manifest, Screened, Search, Trap, TrickNote, Variant, few_seeds
from ablate.run_ids.history import FileReader, file_readers
from ablate.spec.overrides import check_overrides_keep_differences
from ablate.spec.settings import TRICK, Layer
from ablate.spec.spec import Spec
from ablate.spec.stages import without

ADVICE_START = "To make it act"
OFF_POLICY_ADVICE = (
    "To make it act more, let the policy move further within a step: raise train.epochs, train.minibatches or train.lr."
)


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    setups: Mapping[str, AnySetup]
    """The setup of each run, by run id."""
    jobs: Mapping[str, AnyJob]
    """The job of each run, by run id, in launch order."""
    readers: tuple[FileReader, ...] = ()
    """The user's code in every arm, including arms that share their runs with another."""
    screens: tuple[Screen, ...] = ()
    searches: bool = False
    """Whether the sweep has `search` or `tune`."""
    keeps_stages: bool = False
    """Whether `--rerun` leaves the stages as they are, because runs that are not in this plan use them too."""

    def amended(self, **additions: list[Any]) -> "Plan":
        """Return a copy with extra `notes` or `traps` in its manifest."""
        lists = {name: [*getattr(self.manifest, name), *items] for name, items in additions.items()}
        return replace(self, manifest=self.manifest.model_copy(update=lists))

    def shortened(self, seed_counts: Sequence[int]) -> "Plan":
        """Return a copy in which each variant has only its first seeds."""
        variants = [
            variant.model_copy(update={"run_ids": variant.run_ids[:count]})
            for variant, count in zip(self.manifest.variants, seed_counts, strict=True)
        ]
        manifest = self.manifest.model_copy(
            update={"variants": variants, "seeds": self.manifest.seeds[: max(seed_counts)]}
        )
        jobs = {run_id: self.jobs[run_id] for *_, run_id in manifest.runs()}
        return replace(self, manifest=manifest, jobs=jobs).with_stages_listed()

    def with_stages_listed(self) -> "Plan":
        variants = stage_variants(self.stage_jobs(self.jobs))
        return replace(self, manifest=self.manifest.model_copy(update={"stages": variants}))

    def stage_jobs(self, run_ids: Iterable[str], is_wanted: Callable[[str], bool] = bool) -> StageJobs:
        """The stage runs that these runs need. The plan of `ablate eval` has no setups, and trains no stage."""
        return stage_jobs([(self.setups[x], self.jobs[x]) for x in run_ids if x in self.setups], is_wanted)

    def of_stages(self, jobs: StageJobs) -> "Plan":
        """A plan for runs of stages. Its manifest only labels them, and is never stored."""
        names = ", ".join(dict.fromkeys(stage.setup.arm for stage, _ in jobs))
        setups = [(stage.setup, job) for (stage, _), job in jobs.items()]
        plan = self._of_jobs(names, stage_variants(jobs), setups)
        return replace(plan, manifest=plan.manifest.model_copy(update={"branch_at": None}))

    def restricted(self, arms: Collection[str]) -> "Plan":
        """Return a copy that has only the jobs of these arms. Its manifest still describes the whole sweep."""
        run_ids = [run_id for variant, _, run_id in self.manifest.runs() if variant.arm in arms]
        return replace(self, jobs={run_id: self.jobs[run_id] for run_id in run_ids}, keeps_stages=True)

    def trunks_of(self, run_ids: Iterable[str]) -> "Plan | None":
        """The plan of the shared first steps that these runs continue from, if they branch."""
        branches = [(self.setups[job.run_id], job.seed) for job in map(self.jobs.__getitem__, run_ids) if job.trunk]
        trunks = {
            job.run_id: (setup, job)
            for setup, seed in branches
            if isinstance(setup, Setup) and (job := setup.trunk_job(seed))
        }
        return self.of_partial_jobs("shared steps", list(trunks.values())) if trunks else None

    def of_partial_jobs(self, label: str, jobs: list[tuple[Setup, Job]]) -> "Plan":
        """A plan for trunks or screens. Its manifest only labels their progress, and is never stored."""
        empty: dict[str, Any] = {"arm": label, "config": {}, "differences": []}
        variants = [
            Variant(
                cell=setup.cell, evaluation_steps=[job.stop_at or 0], run_ids=[job.run_id], seeds=[job.seed], **empty
            )
            for setup, job in jobs
        ]
        return self._of_jobs(label, variants, jobs)

    def _of_jobs(self, label: str, variants: Sequence[Variant], jobs: list[tuple[Setup, Job]]) -> "Plan":
        changes = {"name": f"{self.manifest.name}, {label}", "variants": variants, "traps": [], "notes": []}
        setups, manifest = {job.run_id: setup for setup, job in jobs}, self.manifest.model_copy(update=changes)
        return Plan(manifest, setups, {job.run_id: job for _, job in jobs}, keeps_stages=True)


def make_plan(spec: Spec, has_gpus: bool | None = None) -> Plan:
    """`has_gpus` resolves `train.device: auto`. It defaults to whether this machine has GPUs."""
    builder, seeding = SetupBuilder(spec, bool(machine.gpus()) if has_gpus is None else has_gpus), spec.seeding
    if spec.is_command:
        check_command_sweep(spec)
    layer_stacks = [(cell, *arm.layers) for _, cell in spec.cells for arm in spec.arms.values()]
    check_overrides_keep_differences(
        spec,
        [builder.draft(*layers) for layers in layer_stacks],
        [builder.draft(*layers, spec.overrides) for layers in layer_stacks],
    )
    entries: list[tuple[AnySetup, dict[str, Any]]] = []
    needs_seeds = len(spec.arms) > 1 and not spec.design.fractional and not seeding.baseline_seeds
    traps = few_seeds(len(seeding.seeds), has_spread=bool(seeding.spread)) if needs_seeds else []
    cells: list[list[AnySetup]] = []
    screens: list[Screen] = []
    for cell, layer in spec.cells:
        arms = {arm: builder.any_setup(arm, cell, layer, *_best_trial_layers(spec, arm, cell)) for arm in spec.arms}
        changes = _changes(spec, builder, arms, layer)
        if own := {name: setup for name, setup in arms.items() if isinstance(setup, Setup)}:
            pairs = [(one, other) for one, other in changes if isinstance(one, Setup) and isinstance(other, Setup)]
            screens.append(screen_of(own[spec.baseline], pairs))
            arms |= _branched_and_checked(spec, builder, own)
        cells.append(list(arms.values()))
        for name, setup in arms.items():
            entries.append((setup, _variant_fields(spec, setup, arms[spec.arms[name].against or spec.baseline])))
        cell_traps = planning_traps(spec, arms, _without_root_model(layer, own.values()))
        traps += [Trap(kind=kind, arm=arm, cell=cell, message=message) for arm, kind, message in cell_traps]
    check_cells_differ(cells, spec)
    own_setups = [setup for setup, _ in entries if isinstance(setup, Setup)]
    notes = [*spec.design.notes, *(note for setup in own_setups for note in _notes(setup))]
    notes += [*stage_notes(spec, own_setups), *borrowed_rate_notes(spec, own_setups)]
    if spec.is_command and spec.space:
        notes.append(
            f"The search chooses settings by {spec.criterion.metric}, which also scores the final runs. Those have "
            "fresh seeds but the same problems, so the settings may do less well on other problems."
        )
    tricks = {type(trick) for setup in own_setups for trick in setup.draft.tricks().values()}
    manifest_fields = {
        "traps": traps,
        "notes": list(dict.fromkeys(notes)),
        "searches": spec.searches,
        "claims": spec.claims,
        "factors": spec.design.factors,
        "fractional": bool(spec.design.fractional),
        "template": spec.template() if spec.design.fractional else None,
        **{name: getattr(seeding, name) for name in ("pilot", "looks", "baseline_seeds", "branch_at", "spread")},
        "tricks": {kind.name: _trick_note(kind) for kind in sorted(tricks, key=lambda kind: kind.name)},
        "screened": [
            Screened(arm=candidate.name, cell=screen.baseline.cell, key=candidate.key)
            for screen in screens
            for candidate in screen.candidates
        ],
    }
    return replace(
        assemble(spec, entries, seeding.seeds, **manifest_fields), screens=tuple(screens), searches=bool(spec.space)
    )


def _without_root_model(cell: Layer, arms: Iterable[Setup]) -> Layer:
    """A cell's model.path is not overridden if every arm starts from that model, or from a stage that does."""
    if (path := cell.settings.get("model.path")) is None or any(root_path(arm) != path.value for arm in arms):
        return cell
    return without(cell, ["model.path"])


def _branched_and_checked(spec: Spec, builder: SetupBuilder, arms: dict[str, Setup]) -> dict[str, Setup]:
    if steps := spec.seeding.branch_at:
        arms = {name: builder.branched(setup, arms[spec.baseline], steps) for name, setup in arms.items()}
    for setup in arms.values():
        check_same_evaluation(setup, arms[spec.baseline], spec)
        check_metric(setup, spec)
    return arms


def _changes(
    spec: Spec, builder: SetupBuilder, arms: dict[str, AnySetup], cell: Layer
) -> list[tuple[AnySetup, AnySetup]]:
    """Each arm with the one that it is compared with. In a fractional factorial, each factor with the baseline."""
    baseline = arms[spec.baseline]
    if not spec.design.fractional:
        compared = {name: arm for name, arm in spec.arms.items() if name != spec.baseline and arm.role != "noise"}
        return [(arms[name], arms[arm.against or spec.baseline]) for name, arm in compared.items()]
    factors = [
        replace(builder.any_setup(spec.baseline, baseline.cell, cell, layer), arm=name)
        for name, layer in spec.design.fractional.items()
    ]
    if idle := next((setup.arm for setup in factors if setup.ingredients == baseline.ingredients), None):
        raise spec.entries["design"].error(f"the factor {idle} changes nothing, because `base` already has it.")
    check_factors_combine(spec, arms, factors)
    return [(setup, baseline) for setup in factors]


def _trick_note(kind: type[Trick]) -> TrickNote:
    paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", kind.__doc__ or ""))
    advice = next((text for text in paragraphs if text.startswith(ADVICE_START)), None) or (
        OFF_POLICY_ADVICE if issubclass(kind, OffPolicy) else f"Run `ablate tricks {kind.name}` to see when it applies."
    )
    return TrickNote(
        measures=re.findall("prompts|steps|groups|responses|tokens", slots_of(kind)[0].measures)[0], advice=advice
    )


def assemble(
    spec: Spec, entries: Sequence[tuple[AnySetup, dict[str, Any]]], seeds: Sequence[int], **manifest_fields: Any
) -> Plan:
    """Build a plan. Each entry pairs a setup with the remaining fields of its `Variant`."""
    variants: list[Variant] = []
    setups: dict[str, AnySetup] = {}
    jobs: dict[str, AnyJob] = {}
    readers: list[FileReader] = []
    for setup, fields in entries:
        variant_jobs = {job.run_id: job for job in (setup.job(seed) for seed in fields.get("seeds") or seeds)}
        setup_fields = {
            "arm": setup.arm,
            "cell": setup.cell,
            "config": flat_config(setup.config, setup.draft),
            "run_ids": list(variant_jobs),
            "evaluation_steps": setup.config.evaluation_steps() if isinstance(setup, Setup) else [0],
        }
        setup_fields |= objective_fields(setup.config) if isinstance(setup, Setup) else {}
        variants.append(Variant.model_validate(setup_fields | fields))
        for each in [setup, *(x.setup for x in ancestors(setup).values())] if isinstance(setup, Setup) else []:
            readers += file_readers(each.config, each.ingredients)
        setups |= dict.fromkeys(variant_jobs, setup)
        jobs |= variant_jobs
    spec_fields = {name: getattr(spec, name) for name in ("name", "question", "command", "criterion", "baseline")}
    plan_fields = {"profile": spec.profile.name, "seeds": list(seeds), "variants": variants}
    manifest = Manifest.model_validate(spec_fields | plan_fields | manifest_fields)
    jobs = {run_id: jobs[run_id] for _, _, run_id in manifest.runs()}
    return Plan(manifest, setups, jobs, tuple(readers)).with_stages_listed()


def _search_for(spec: Spec, arm: str, cell: Cell) -> Search | None:
    """Return the finished search for this arm and cell, if any. A control uses the baseline's search."""
    owner = arm if spec.arms[arm].role == "arm" else spec.baseline
    return next((search for search in spec.searches if (search.arm, search.cell) == (owner, cell)), None)


def _best_trial_layers(spec: Spec, arm: str, cell: Cell) -> list[Layer]:
    if not spec.space or not (search := _search_for(spec, arm, cell)):
        return []
    return [spec.layer(spec.space.settings(search.trials[search.best].settings))]


def _variant_fields(spec: Spec, setup: AnySetup, against: AnySetup) -> dict[str, Any]:
    arm, search = spec.arms[setup.arm], _search_for(spec, setup.arm, setup.cell)
    tried = {key for trial in search.trials for key in trial.settings} if search else set()
    return {
        "differences": differences(setup, against),
        "seeds": spec.seeding.own_seeds(arm, is_baseline=setup.arm == spec.baseline),
        "parameters": (isinstance(setup, Setup) and size_of(Path(setup.model.folder)).parameters) or None,
        "against": arm.against,
        "role": arm.role,
        "factors": arm.factors,
        "redundant": list(redundant(setup)),
        "inert": list(inert(setup)),
        "tuned": [key for key in spec.space.dimensions if key in tried] if spec.space else [],
    }


def _notes(setup: Setup) -> Iterator[str]:
    yield from setup.dataset.notes
    train, eval_rewards = setup.config.train, setup.config.eval.rewards
    if len(eval_rewards) > 1 and "eval.rewards" not in setup.draft.settings:
        names = " and ".join(reward.label for reward in eval_rewards)
        yield f"eval/accuracy is the weighted sum of {names}. To evaluate with fewer rewards, set eval.rewards."
    if train.warmup > train.steps:
        yield f"train.warmup ({train.warmup}) is longer than train.steps ({train.steps}), so train.lr is never reached."
    last_phases = {name: (phase, steps[-1]) for phase, steps in setup.config.spans() for name in phase.schedules}
    for name, (phase, last_step) in last_phases.items():
        setting = setup.draft.settings.get(TRICK + name)  # The trunk of a branch may have other schedules.
        for parameter, schedule in phase.schedules[name].items():
            is_own = setting and parameter in setting.timing.schedules
            if is_own and (value := schedule.value_at(last_step)) != schedule.to_value:
                yield (
                    f"The schedule of {name}.{parameter} is cut short after step {last_step}, so it ends at "
                    f"{value:.3g} and not at {schedule.to_value}."
                )
