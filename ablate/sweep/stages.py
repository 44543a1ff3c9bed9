"""The stages of a sweep: any search, then any pilot, then the runs that answer its question."""

from dataclasses import replace
from pathlib import Path

from ablate.launch.execute import Executor
from ablate.planning import seed_counts
from ablate.planning.plan import Plan, make_plan
from ablate.records.manifest import Manifest
from ablate.spec.spec import Spec


class Stages:
    """Creating it checks the sweep, and writes nothing."""

    def __init__(self, spec: Spec, out: Path, has_gpus: bool | None = None) -> None:
        self.name, spec = spec.name, replace(spec, out=out)
        self._spec, self._out, self._has_gpus = spec, out, has_gpus
        self._first = make_plan(spec, has_gpus)
        self._searcher = None
        if spec.space:
            from ablate.sweep.search import Searcher

            self._searcher = Searcher(spec, out, has_gpus)

    def plan(self) -> Plan:
        """As far as the stored runs settle it."""
        spec = self._searcher.settled() if self._searcher else self._spec
        if spec is not None:
            return self._settled(spec, self._planned(spec))
        space, searches = self._spec.space, len(self._spec.cells) * len(self._spec.searched_arms())
        assert space
        trials, keys = searches * space.trials, ", ".join(space.dimensions)
        note = f"First come {trials} trials, of up to {trials * space.budget.seeds} runs in all, which set {keys}."
        return self._first.amended(notes=[note])

    def follow(self, executor: Executor) -> Manifest:
        spec = self._searcher.run(executor) if self._searcher else self._spec
        plan = self._planned(spec)
        if spec.pilot and (executor.rerun or not seed_counts.after_pilot(spec, plan, self._out, self._has_gpus)):
            executor.complete(plan.amended(traps=seed_counts.added_seeds(plan.manifest, self._out)))
        return executor.complete(self._settled(spec, plan))

    def _planned(self, spec: Spec) -> Plan:
        return self._first if spec is self._spec else make_plan(spec, self._has_gpus)

    def _settled(self, spec: Spec, plan: Plan) -> Plan:
        if spec.pilot:
            unfinished = f"These are the pilot's seeds. Once they have ended, there may be up to {spec.pilot.max}."
            plan = seed_counts.after_pilot(spec, plan, self._out, self._has_gpus) or plan.amended(notes=[unfinished])
        return plan.amended(traps=seed_counts.added_seeds(plan.manifest, self._out))
