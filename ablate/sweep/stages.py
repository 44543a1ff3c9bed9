"""The stages of a sweep: an optional search, an optional pilot, then the final runs."""

from dataclasses import replace
from pathlib import Path

from ablate.launch.execute import Executor
from ablate.planning import seed_counts
from ablate.planning.plan import Plan, make_plan
from ablate.records.manifest import Manifest
from ablate.spec.spec import Spec


class Stages:
    """Plans and runs one sweep. The constructor validates it, and writes nothing."""

    def __init__(self, spec: Spec, out: Path, has_gpus: bool | None = None) -> None:
        self.name, spec = spec.name, replace(spec, out=out)
        self._spec, self._out, self._has_gpus = spec, out, has_gpus
        self._initial_plan = make_plan(spec, has_gpus)
        self._searcher = None
        if spec.space:
            from ablate.sweep.search import Searcher

            self._searcher = Searcher(spec, out, has_gpus)

    def plan(self) -> Plan:
        """Return the plan as far as the stored runs determine it."""
        spec = self._searcher.settled() if self._searcher else self._spec
        if spec is not None:
            return self._with_final_seeds(spec, self._plan_for(spec))
        space, searches = self._spec.space, len(self._spec.cells) * len(self._spec.searched_arms())
        assert space
        trials, keys = searches * space.trials, ", ".join(space.dimensions)
        note = (
            f"A search runs first, with {trials} trials (up to {trials * space.budget.seeds} runs in total) to choose "
            f"{keys}."
        )
        return self._initial_plan.amended(notes=[note])

    def follow(self, executor: Executor) -> Manifest:
        spec = self._searcher.run(executor) if self._searcher else self._spec
        plan = self._plan_for(spec)
        if spec.pilot and (executor.rerun or not seed_counts.after_pilot(spec, plan, self._out, self._has_gpus)):
            executor.complete(plan.amended(traps=seed_counts.added_seeds(plan.manifest, self._out)))
        manifest = executor.complete(self._with_final_seeds(spec, plan))
        if executor.has_twin_code and (replanned := make_plan(spec, self._has_gpus)).jobs.keys() != plan.jobs.keys():
            return executor.complete(self._with_final_seeds(spec, replanned))
        return manifest

    def _plan_for(self, spec: Spec) -> Plan:
        return self._initial_plan if spec is self._spec else make_plan(spec, self._has_gpus)

    def _with_final_seeds(self, spec: Spec, plan: Plan) -> Plan:
        if spec.pilot:
            pilot_note = (
                f"These are the pilot's seeds. After the pilot, the sweep may use up to {spec.pilot.max} seeds."
            )
            plan = seed_counts.after_pilot(spec, plan, self._out, self._has_gpus) or plan.amended(notes=[pilot_note])
        return plan.amended(traps=seed_counts.added_seeds(plan.manifest, self._out))
