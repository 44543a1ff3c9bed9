"""Wraps an Optuna study that proposes trials in rounds. This is the only module that imports Optuna.

Each round is drawn from an in-memory copy of the study, and is stored only when it finishes. A search that is killed
therefore proposes the same trials when it restarts, and finds their runs in the cache.
"""

import warnings
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from ablate.records.manifest import Trial
from ablate.seeds import derive_seed
from ablate.spec.settings import TRICK
from ablate.spec.space import SearchRange, Space

RANDOM_TRIALS = 8
MIN_COMPLETED_TRIALS = 3
STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "invalid": TrialState.PRUNED,  # The sampler steers away from pruned trials, but ignores failed ones.
    "failed": TrialState.FAIL,
}


@dataclass
class ProposedTrial:
    trial: optuna.Trial
    settings: dict[str, Any]
    reported: set[int] = field(default_factory=set)


class _NoLock:
    """Replaces Optuna's lock file, which a killed process would leave behind. The caller holds the search's lock."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _final_score(trial: FrozenTrial) -> float | None:
    """Optuna gives a pruned trial its last intermediate value, which must not count as a score."""
    return trial.value if trial.state == TrialState.COMPLETE else None


class Study:
    """The caller must hold the search's lock while it adds trials."""

    def __init__(self, file: Path, name: str, space: Space, goal: str) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._name, self._space = name, space
        self._direction: Literal["maximize", "minimize"] = "maximize" if goal == "max" else "minimize"
        lock: Any = _NoLock()
        self._storage = JournalStorage(JournalFileBackend(str(file), lock)) if file.exists() else None
        self._in_memory = optuna.create_study(direction=self._direction)
        if self._storage and name in optuna.get_all_study_names(self._storage):
            self._in_memory.add_trials(optuna.load_study(study_name=name, storage=self._storage).trials)

    def trials(self) -> list[Trial]:
        return [
            Trial(number=trial.number, settings=trial.params, score=_final_score(trial), **trial.user_attrs)
            for trial in self._in_memory.trials
        ]

    def ask(self) -> list[ProposedTrial]:
        """Propose the next round of trials, or none if the budget is spent. Every study uses the same sampler seeds."""
        space, trial_count = self._space, len(self._in_memory.trials)
        numbers = range(trial_count, min(trial_count + space.budget.parallel, space.trials))
        with warnings.catch_warnings(action="ignore"):
            seed = derive_seed("trials", trial_count) % 2**32
            self._in_memory.sampler = optuna.samplers.TPESampler(
                n_startup_trials=RANDOM_TRIALS, seed=seed, constant_liar=True
            )
        self._in_memory.pruner = optuna.pruners.MedianPruner(n_startup_trials=MIN_COMPLETED_TRIALS)
        if space.trials == space.grid_size:
            grid = list(product(*(values for values in space.dimensions.values() if isinstance(values, list))))
            for number in numbers:
                self._in_memory.enqueue_trial(dict(zip(space.dimensions, grid[number], strict=True)))
        return [ProposedTrial(trial := self._in_memory.ask(), self._suggest(trial)) for _ in numbers]

    def should_prune(self, proposed: ProposedTrial, step: int, value: float) -> bool:
        """Report a value. Prune if the trial's best so far is worse than the median of earlier rounds at this step."""
        proposed.reported.add(step)
        proposed.trial.report(value, step)
        return self._space.budget.prune and proposed.trial.should_prune()

    def store_round(self, results: list[tuple[ProposedTrial, str, float | None, str]]) -> None:
        """Store a finished round. Each item holds a trial, its state, its score and the reason for its state."""
        assert self._storage
        stored = optuna.create_study(
            storage=self._storage, study_name=self._name, direction=self._direction, load_if_exists=True
        )
        for proposed, state, score, reason in results:
            proposed.trial.set_user_attr("state", state)
            proposed.trial.set_user_attr("reason", reason)
            stored.add_trial(self._in_memory.tell(proposed.trial, score, STATES[state]))

    def importances(self) -> dict[str, float]:
        """Return the fANOVA importance of each key that all completed trials have, or nothing if there are too few."""
        complete = self._in_memory.get_trials(states=[TrialState.COMPLETE])
        if len(complete) < MIN_COMPLETED_TRIALS or len({trial.value for trial in complete}) < 2:
            return {}
        keys = [key for key in self._space.dimensions if all(key in trial.params for trial in complete)]
        with warnings.catch_warnings(action="ignore"):
            evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
            importances = optuna.importance.get_param_importances(self._in_memory, evaluator=evaluator, params=keys)
        return {key: float(share) for key, share in importances.items()}

    def _suggest(self, trial: optuna.Trial) -> dict[str, Any]:
        values: dict[str, Any] = {}
        # Suggest on/off switches first, because a trick that is off has no parameters.
        for key, dimension in sorted(self._space.dimensions.items(), key=lambda item: item[0].count(".")):
            if key.startswith(TRICK) and values.get(key.rpartition(".")[0]) is False:
                continue
            if not isinstance(dimension, SearchRange):
                values[key] = trial.suggest_categorical(key, dimension)
            elif isinstance(dimension.low, int) and isinstance(dimension.high, int):
                values[key] = trial.suggest_int(key, dimension.low, dimension.high, log=dimension.log)
            else:
                values[key] = trial.suggest_float(key, dimension.low, dimension.high, log=dimension.log)
        return values
