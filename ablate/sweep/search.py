"""`search` and `tune`: choose settings by ordinary runs that are scored on the validation problems."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from ablate import machine
from ablate.analysis.runs import load_runs
from ablate.errors import InputError, LauncherError
from ablate.launch.execute import Executor
from ablate.planning.plan import Plan, assemble
from ablate.planning.setups import Setup, SetupBuilder
from ablate.records import files
from ablate.records.manifest import TRIALS, Cell, Search, Trial, label_in
from ablate.run_ids import code, ingredients
from ablate.run_ids.folding import is_literal
from ablate.spec.settings import Layer
from ablate.spec.spec import TRIAL_SEEDS, WINNER, Spec
from ablate.spec.yaml_nodes import Node
from ablate.sweep.optuna_study import Asked, Study
from ablate.terminal import tell

JOURNAL = "optuna.log"
GRACE = 1 / 3  # Of a run's steps, before which no trial is pruned.


@dataclass(frozen=True)
class Subject:
    """One arm in one cell."""

    arm: str
    cell: Cell
    layer: Layer
    validation: Layer
    name: str
    """Of its study. It hashes what decides a trial's score, so a changed sweep starts anew."""


@dataclass
class TrialState:
    subject: Subject
    asked: Asked
    setup: Setup | None = None
    ending: tuple[str, float | None, str] | None = None
    """State, score and reason."""


class Searcher:
    """Creating it checks the search, and writes nothing."""

    def __init__(self, spec: Spec, out: Path, has_gpus: bool | None) -> None:
        assert spec.space
        self._spec, self._space, self._out = spec, spec.space, out
        self._builder = SetupBuilder(spec, bool(machine.gpus()) if has_gpus is None else has_gpus)
        self._seeds = [TRIAL_SEEDS + seed for seed in range(spec.space.budget.seeds)]
        self._origin = next(iter(spec.space.nodes.values())).origin
        self._journal = out / spec.name / JOURNAL
        metric = spec.criterion.metric
        if metric.startswith("validation/"):
            raise spec.entries["metric"].error("the search reads the validation problems, so they cannot confirm it.")
        metric = f"validation/{metric.rpartition('/')[2]}" if metric.startswith("eval/") else metric
        self._criterion = spec.criterion.model_copy(update={"metric": metric})
        self._subjects = [self._subject(arm, *cell) for cell in spec.cells for arm in spec.searched_arms()]

    def settled(self) -> Spec | None:
        """The spec with its winners, if every search is over."""
        studies = list(map(self._study, self._subjects))
        if any(len(study.trials()) < self._space.trials for study in studies):
            return None
        return replace(self._spec, searches=list(map(self._result, self._subjects, studies)))

    def run(self, executor: Executor) -> Spec:
        self._journal.parent.mkdir(parents=True, exist_ok=True)
        with files.locked(self._journal.with_name(".search.lock")):
            # A line that a crash cut off would run into the next one.
            whole = self._journal.read_bytes() if self._journal.exists() and not executor.rerun else b""
            files.write_atomically(self._journal, whole[: whole.rfind(b"\n") + 1])
            while (spec := self.settled()) is None:
                self._round(executor)
        return spec

    def _round(self, executor: Executor) -> None:
        studies = {subject.name: self._study(subject) for subject in self._subjects}
        earlier = [(each, trial) for each in self._subjects for trial in studies[each.name].trials()]
        attempts = [
            self._attempt(each, asked, executor) for each in self._subjects for asked in studies[each.name].ask()
        ]
        live = [each for each in attempts if each.setup]
        setups = [each.setup for each in live if each.setup]
        before = [
            self._setup(each, trial.number, trial.settings) for each, trial in earlier if trial.state != "invalid"
        ]
        self._plan([*before, *setups]).manifest.save(self._out, TRIALS)
        plans = [self._plan([setup]) for setup in setups]

        def watch() -> Iterator[str]:
            """The runs that are no longer wanted."""
            for attempt, plan in zip(live, plans, strict=True):
                if not attempt.ending:
                    attempt.ending = self._judge(attempt, studies[attempt.subject.name], plan)
            wanted = {id_ for each, plan in zip(live, plans, strict=True) if not each.ending for id_ in plan.jobs}
            return (run_id for plan in plans for run_id in plan.jobs if run_id not in wanted)

        if live:
            # Trial by trial, so that one can be pruned before any of its seeds has run to the end.
            jobs = {run_id: job for plan in plans for run_id, job in plan.jobs.items()}
            executor.forget(self._plan(setups))
            executor.execute(replace(self._plan(setups), jobs=jobs), watch)
        watch()
        for attempt, plan in zip(live, plans, strict=True):
            attempt.ending = attempt.ending or self._failure(plan)
        has_worked = any(trial.state == "complete" for _, trial in earlier)
        if len(live) > 1 and not has_worked and all(each.ending and each.ending[0] == "failed" for each in live):
            raise LauncherError(f"every trial of a round failed. The first: {self._failure(plans[0])[2]}")
        for name, study in studies.items():
            study.keep([(each.asked, *each.ending) for each in attempts if each.subject.name == name and each.ending])
        for each in attempts:
            state, score, reason = each.ending or ("", None, "")
            label = f"{label_in(each.subject.arm, each.subject.cell)}, trial {each.asked.trial.number}"
            tell(f"{label}: {state}. {reason or f'{self._criterion.metric} is {score:.3f}.'}")

    def _attempt(self, subject: Subject, asked: Asked, executor: Executor) -> TrialState:
        try:
            setup = self._setup(subject, asked.trial.number, asked.settings)
            executor.check(self._plan([setup]))
        except InputError as error:
            return TrialState(subject, asked, ending=("invalid", None, error.message))
        return TrialState(subject, asked, setup)

    def _judge(self, attempt: TrialState, study: Study, plan: Plan) -> tuple[str, float | None, str] | None:
        """Step by step, so that the ending does not depend on when it is looked at."""
        runs = load_runs(plan.manifest, self._out)
        curves, schedule = [run.curve(self._criterion.metric) for run in runs], runs[0].schedule
        for step in schedule[1:-1]:
            if step < GRACE * schedule[-1] or step in attempt.asked.reported:
                continue
            if not all(step in curve for curve in curves):
                break
            if study.lags(attempt.asked, step, value := fmean(curve[step] for curve in curves)):
                return "pruned", None, f"It had {value:.3f} at step {step}."
        scores = [run.score for run in runs if run.score is not None]
        return ("complete", fmean(scores), "") if len(scores) == len(runs) else None

    def _failure(self, plan: Plan) -> tuple[str, None, str]:
        outcomes = [run.outcome for run in load_runs(plan.manifest, self._out)]
        if any(outcome.status == "pending" for outcome in outcomes):
            raise LauncherError("the search stopped before its trials were over. The same command carries on.")
        return "failed", None, next((each.reason for each in outcomes if each.reason), "It never recorded the metric.")

    def _subject(self, arm: str, cell: Cell, layer: Layer) -> Subject:
        plain = self._builder.setup(arm, cell, layer)
        self._check_scored_alike(plain, layer)
        data = plain.config.data
        if not data.validation and not data.train.task:
            raise InputError("a search reads only data.validation, which is not set.", self._origin)
        # A generated task has a split for this. It is that of the task which is evaluated.
        source = next((each for each in data.eval if each.task), data.train)
        parts = {} if data.validation else source.model_dump(include={"task", "size"}, exclude_none=True)
        validation = self._spec.layer(
            {f"data.validation.{key}": Node(x, self._origin, str(x)) for key, x in parts.items()}
        )
        decided_by = self._builder.setup(arm, cell, layer, validation).ingredients
        scoring = self._criterion.model_dump(include={"metric", "goal", "score_last"})
        space = [repr(self._space.dimensions), self._space.trials == self._space.grid_size, self._code()]
        space.append(self._space.budget.prune)
        digest = ingredients.run_id({"run": decided_by, "scoring": scoring, "space": space}, len(self._seeds))
        return Subject(arm, cell, layer, validation, f"{label_in(arm, cell)} {digest}")

    def _check_scored_alike(self, plain: Setup, layer: Layer) -> None:
        for key, dimension in self._space.dimensions.items():
            if key in self._spec.profile.conditions or key.startswith("data."):
                for value in dimension if isinstance(dimension, list) else (dimension.low, dimension.high):
                    chosen = self._spec.layer(self._space.settings({key: value}))
                    dataset = self._builder.setup(plain.arm, plain.cell, layer, chosen).dataset
                    if dataset.digests["eval"] != plain.dataset.digests["eval"]:
                        raise self._space.nodes[key].error(
                            "this changes the evaluation problems. Set data.eval in base."
                        )

    def _code(self) -> list[list[str]]:
        """The code of the tricks that the space can turn on."""
        known, dimensions = self._spec.base.known, self._space.dimensions
        # By trick, the parameters that some trial may set.
        varied: dict[str, set[str]] = defaultdict(set)
        for key in (key for key in dimensions if key.startswith("tricks.")):
            _, name, *parameter = key.split(".")
            varied[name].update(parameter)
        for choices in (dimensions.get("recipe"), dimensions.get("tricks")):
            for choice in filter(None, choices if isinstance(choices, list) else []):
                for trick in known.named_recipe(choice) if choice in known.recipes else []:
                    varied[trick.name] |= trick.model_fields_set
                if choice not in known.recipes:
                    varied.setdefault(choice, set())
        digests = []
        for name, parameters in sorted(varied.items()):
            kind, home = known.tricks[name], known.homes.get(name)
            defaults = {
                key: x.default
                for key, x in kind.model_fields.items()
                if key not in parameters and is_literal(x.default)
            }
            digests.append(code.of_trick(kind, home, defaults, self._builder.code_aliases if home else [])[1])
        return digests

    def _study(self, subject: Subject) -> Study:
        return Study(self._journal, subject.name, self._space, self._criterion.goal)

    def _setup(self, subject: Subject, number: int, settings: dict[str, Any]) -> Setup:
        chosen = self._spec.layer(self._space.settings(settings))
        setup = self._builder.setup(subject.arm, subject.cell, subject.layer, subject.validation, chosen)
        return replace(setup, arm=f"{subject.arm} trial {number}")

    def _plan(self, setups: list[Setup]) -> Plan:
        entries = [(setup, {"differences": list[Any]()}) for setup in setups]
        return assemble(self._spec, entries, self._seeds, criterion=self._criterion, traps=[], notes=[])

    def _result(self, subject: Subject, study: Study) -> Search:
        trials, sign = study.trials()[: self._space.trials], 1 if self._criterion.goal == "max" else -1
        complete = [trial for trial in trials if trial.state == "complete"]
        if not complete:
            raise InputError(
                f"no trial of {subject.arm} could be completed. The first: {trials[0].reason}", self._origin
            )
        best = max(complete, key=lambda trial: sign * (trial.score or 0))
        found = {"trials": trials, "best": best.number, "importances": study.importances()}
        about = {"arm": subject.arm, "cell": subject.cell, "metric": self._criterion.metric}
        return Search.model_validate(about | found | {"sweep": self._sweep(subject, best)})

    def _sweep(self, subject: Subject, best: Trial) -> str:
        """For `tune`, only the arm's further settings."""
        entries = self._spec.entries
        if entries["search"].value is None:
            return yaml.safe_dump({subject.arm: best.settings}, sort_keys=False, allow_unicode=True)
        kept = {key: node.plain() for key, node in entries.items() if node.value is not None and key != "search"}
        kept |= {"name": f"{self._spec.name[:90]}-{WINNER}", "arms": {self._spec.baseline: {}, WINNER: best.settings}}
        kept |= {"across": {key: [value] for key, value in subject.cell.items()}} if subject.cell else {}
        return f"# Found by: {' '.join(self._spec.command.split())}\n" + yaml.safe_dump(
            kept, sort_keys=False, allow_unicode=True
        )
