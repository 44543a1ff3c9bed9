"""Plans and runs screens, which measure how far each arm moves the update. One baseline run serves each cell."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ablate.analysis.ranking import Ranked, Ranking
from ablate.config.screening import Screening
from ablate.errors import InputError, LauncherError, Origin
from ablate.launch.execute import Executor
from ablate.launch.launcher import Launcher
from ablate.planning.plan import Plan, make_plan
from ablate.planning.setups import SetupBuilder
from ablate.planning.stages import runs_for
from ablate.recipe.preference import example_kind
from ablate.recipe.recipe import Recipe
from ablate.recipe.slot_table import conflict
from ablate.records.manifest import Role
from ablate.records.run_folder import RESULTS, RunFolder
from ablate.records.screens import SCREENS, shifts_in, stored_shifts
from ablate.spec.designs import Arm, Design
from ablate.spec.settings import TRICK_KEYS, Layer
from ablate.spec.spec import Spec
from ablate.spec.yaml_nodes import Node
from ablate.terminal import tell

# The points of training at which to measure, as fractions of its steps.
FULL_POINTS, BRIEF_POINTS = (0, 1 / 3, 2 / 3), (0, 0.1)
MAX_POINTS = 100
ARMS_TO_TEST = 4
LOOKS = [3, 4, 5, 6, 8]


def screen(spec: Spec, launcher: Launcher, out: Path, steps: Sequence[int], *, catalogue: bool, rerun: bool) -> Ranking:
    """`steps` may be empty, for the default points."""
    spec.need_own_trainer("a screen")
    branch_at, spec = spec.seeding.branch_at, replace(spec, out=out, seeding=replace(spec.seeding, branch_at=None))
    spec = _with_catalogue(spec, launcher.has_gpus()) if catalogue else spec
    plan = make_plan(spec, launcher.has_gpus())
    _check(plan, steps)
    screens = _plan_screens(plan, steps, FULL_POINTS, branch_at or 0)
    Executor([], launcher, out, rerun=rerun).screen(screens)
    ranked, notes = [], list(spec.design.notes)
    folders = {repr(screens.setups[job_id].cell): RunFolder(out / SCREENS, job_id) for job_id in screens.jobs}
    for each in plan.screens:
        cell, shifts = each.baseline.cell, []
        if folder := folders.get(repr(cell)):
            if (outcome := folder.outcome()).status not in RESULTS:
                raise LauncherError(f"the screen failed: {outcome.reason} See {folder.log}")
            notes += [f"The baseline {outcome.status}, so later points are missing. {outcome.reason}"] * bool(
                outcome.reason
            )
            shifts = shifts_in(folder)
        ranked += [Ranked.of(x.name, cell, [shift for shift in shifts if shift.key == x.key]) for x in each.candidates]
        ranked += [Ranked(arm, cell, [], None, reason) for arm, reason in each.left_out.items()]
    ranking = Ranking(plan.manifest, ranked, notes)
    if not (top := ranking.top(ARMS_TO_TEST)):
        return ranking
    template = spec.template()
    against = {name: arm.against for name, arm in spec.arms.items() if arm.against and not arm.generated}

    def with_references(name: str) -> list[str]:
        return [*with_references(against[name]), name] if name in against else [name]

    names = [name for arm in (spec.baseline, *top) for name in with_references(arm)]
    arms = {name: [name] if name in template.changes else [] for name in names}
    against = {name: other for name, other in against.items() if name in arms}
    return replace(ranking, sweep=template.text(f"{spec.name[:90]}-top", arms, {"looks": LOOKS}, against))


def screen_briefly(plan: Plan, executor: Executor, out: Path) -> None:
    """Measure the shifts for a sweep's report, unless they are known. A failure only leaves them out of it."""
    first_step = (plan.manifest.branch_at or -1) + 1  # A screen that continues from the trunk has to make one step.
    stored = {} if executor.rerun else stored_shifts(out)
    known = {key for key, shifts in stored.items() if shifts[-1].step >= (plan.manifest.branch_at or 0)}
    unknown = tuple(each for each in plan.screens if any(x.key not in known for x in each.candidates))
    if (screens := _plan_screens(replace(plan, screens=unknown), (), BRIEF_POINTS, first_step)).jobs:
        try:
            executor.screen(screens)
        except (InputError, LauncherError) as error:
            tell(f"The update shifts were not measured: {error}")


def _check(plan: Plan, steps: Sequence[int]) -> None:
    if not any(each.candidates for each in plan.screens):
        reasons = [f"{arm}: {reason}" for arm, reason in plan.screens[0].left_out.items()]
        raise InputError(" ".join(["this sweep has no arm to screen. Add one, or use --catalogue.", *reasons[:3]]))
    last_step = min(each.baseline.config.train.steps for each in plan.screens)
    if len(set(steps)) > MAX_POINTS or not all(0 <= step <= last_step for step in steps):
        raise InputError(f"give at most {MAX_POINTS} steps, each from 0 to train.steps ({last_step}).", Origin("--at"))


def _plan_screens(plan: Plan, steps: Sequence[int], fractions: Sequence[float], first_step: int) -> Plan:
    """Without `steps`, the points are `fractions` of the way from `first_step` to the end of training."""
    jobs, manifest = [], plan.manifest
    trunks = {repr(x.cell): plan.jobs[x.run_ids[0]].trunk for x in manifest.variants if x.arm == manifest.baseline}
    for each in (each for each in plan.screens if each.candidates):
        baseline, last_step = each.baseline, each.baseline.config.train.steps
        # Until the lag has built up, an off-policy correction has less to correct.
        start = max(first_step, min(baseline.config.rollout.lag, last_step))
        points = sorted({*steps} or {start + int(fraction * max(0, last_step - start)) for fraction in fractions})
        job = baseline.job(manifest.seeds[0]).partial(points[-1], Screening(steps=points, candidates=each.candidates))
        stages = runs_for((config for config, _ in job.configs()), baseline.stages, job.seed)
        jobs.append((baseline, job.model_copy(update={"trunk": trunks[repr(baseline.cell)], "stages": stages})))
    return plan.of_partial_jobs("screen", jobs)


def _with_tricks_in_baseline(spec: Spec) -> Spec:
    """Move the command line's tricks into the baseline arm. As overrides, they would undo the catalogue's changes."""
    entries = spec.overrides.entries
    if not (tricks := {key: node for key, node in entries.items() if key.partition(".")[0] in TRICK_KEYS}):
        return spec
    others = {key: node for key, node in entries.items() if key not in tricks}
    return replace(
        spec,
        design=Design({spec.baseline: Arm((*spec.arms[spec.baseline].layers, spec.layer(tricks)))}),
        overrides=Layer(others, spec.profile.conditions, Path(), spec.base.known),
        arguments=shlex.join(word for word in shlex.split(spec.arguments) if word.partition("=")[0] not in tricks),
    )


def _with_catalogue(spec: Spec, has_gpus: bool) -> Spec:
    """One arm per known trick: it adds the trick in place of any that conflict, or removes it from the baseline."""
    spec = _with_tricks_in_baseline(spec)
    baseline, (cell, cell_layer) = spec.arms[spec.baseline], spec.cells[0]
    builder, origin, known = SetupBuilder(spec, has_gpus), Origin("--catalogue"), spec.base.known
    in_baseline = {trick.name: trick for trick in builder.setup(spec.baseline, cell, cell_layer).config.recipe()}
    design = Design({spec.baseline: Arm(baseline.layers)})
    left_out: dict[str, list[str]] = {}
    for name in known.tricks:
        arm = f"{'without' if name in in_baseline else 'with'}_{name}"
        try:
            added = [] if name in in_baseline else [known.parse(name)]
            removed = [
                other for other in in_baseline if other == name or any(conflict(x, in_baseline[other]) for x in added)
            ]
            lists = {"tricks": [trick.name for trick in added], "without": removed}
            layer = spec.layer(
                {key: Node([Node(x, origin, x) for x in names], origin) for key, names in lists.items() if names}
            )
            for cell, cell_layer in spec.cells:
                recipe = builder.setup(spec.baseline, cell, cell_layer, layer).config.recipe()
                if bool(example_kind(recipe)) != bool(example_kind(Recipe(in_baseline.values()))):
                    raise InputError("it would replace the objective, and not only change it.")
        except InputError as error:
            left_out.setdefault(error.message.removeprefix(f"{name} cannot run: "), []).append(arm)
        else:
            role: Role = "random_reward" if arm == "with_random_reward" else "arm"
            design.arms.setdefault(arm, Arm((*baseline.layers, layer), role=role))
    design.notes.extend(f"Left out ({', '.join(arms)}): {reason}" for reason, arms in left_out.items())
    return replace(spec, design=design, claims=[], space=None)
