"""One Optuna study, which hands out trials in rounds. This is the one module that imports Optuna.

A round is asked of a copy in memory and stored when it is over. A search that is killed therefore asks for the same
trials again, and finds their runs in the cache.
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
LEAST_RIVALS = 3
STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "invalid": TrialState.PRUNED,  # The sampler avoids what was pruned, and ignores what failed.
    "failed": TrialState.FAIL,
}


@dataclass
class Asked:
    trial: optuna.Trial
    settings: dict[str, Any]
    reported: set[int] = field(default_factory=set)


class _HeldByCaller:
    """Optuna's own lock is a file, which a killed process leaves behind."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _final(trial: FrozenTrial) -> float | None:
    """Optuna gives a pruned trial its last value on the way, which is no score."""
    return trial.value if trial.state == TrialState.COMPLETE else None


class Study:
    """Whoever adds trials holds the search's lock."""

    def __init__(self, file: Path, name: str, space: Space, goal: str) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._name, self._space = name, space
        self._direction: Literal["maximize", "minimize"] = "maximize" if goal == "max" else "minimize"
        lock: Any = _HeldByCaller()
        self._storage = JournalStorage(JournalFileBackend(str(file), lock)) if file.exists() else None
        self._copy = optuna.create_study(direction=self._direction)
        if self._storage and name in optuna.get_all_study_names(self._storage):
            self._copy.add_trials(optuna.load_study(study_name=name, storage=self._storage).trials)

    def trials(self) -> list[Trial]:
        return [
            Trial(number=each.number, settings=each.params, score=_final(each), **each.user_attrs)
            for each in self._copy.trials
        ]

    def ask(self) -> list[Asked]:
        """The next round, and none once the budget is spent. Every study starts from the same draws."""
        space, done = self._space, len(self._copy.trials)
        numbers = range(done, min(done + space.budget.parallel, space.trials))
        with warnings.catch_warnings(action="ignore"):
            seed = derive_seed("trials", done) % 2**32
            self._copy.sampler = optuna.samplers.TPESampler(
                n_startup_trials=RANDOM_TRIALS, seed=seed, constant_liar=True
            )
        self._copy.pruner = optuna.pruners.MedianPruner(n_startup_trials=LEAST_RIVALS)
        if space.trials == space.grid_size:
            grid = list(product(*(each for each in space.dimensions.values() if isinstance(each, list))))
            for number in numbers:
                self._copy.enqueue_trial(dict(zip(space.dimensions, grid[number], strict=True)))
        return [Asked(trial := self._copy.ask(), self._suggest(trial)) for _ in numbers]

    def lags(self, asked: Asked, step: int, value: float) -> bool:
        """Whether its best so far is worse than the median, at this step, of the trials of earlier rounds."""
        asked.reported.add(step)
        asked.trial.report(value, step)
        return self._space.budget.prune and asked.trial.should_prune()

    def keep(self, round_: list[tuple[Asked, str, float | None, str]]) -> None:
        """Each trial with its state, score and reason."""
        assert self._storage
        stored = optuna.create_study(
            storage=self._storage, study_name=self._name, direction=self._direction, load_if_exists=True
        )
        for asked, state, score, reason in round_:
            asked.trial.set_user_attr("state", state)
            asked.trial.set_user_attr("reason", reason)
            stored.add_trial(self._copy.tell(asked.trial, score, STATES[state]))

    def importances(self) -> dict[str, float]:
        """By fANOVA, among the keys that every completed trial has. Empty where there are too few trials to say."""
        complete = self._copy.get_trials(states=[TrialState.COMPLETE])
        if len(complete) < LEAST_RIVALS or len({trial.value for trial in complete}) < 2:
            return {}
        keys = [key for key in self._space.dimensions if all(key in trial.params for trial in complete)]
        with warnings.catch_warnings(action="ignore"):
            evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
            found = optuna.importance.get_param_importances(self._copy, evaluator=evaluator, params=keys)
        return {key: float(share) for key, share in found.items()}

    def _suggest(self, trial: optuna.Trial) -> dict[str, Any]:
        values: dict[str, Any] = {}
        # Switches come first, because a trick that is off has no parameters.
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
