"""The resolved setup of one arm in one cell: its merged config, its model and its data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablate import model_traits
from ablate.config import RunConfig
from ablate.config.rewards import FunctionReward
from ablate.errors import InputError, Origin
from ablate.planning.job import Job
from ablate.records.code_aliases import CodeAlias
from ablate.records.manifest import Cell, Difference, flatten
from ablate.run_ids import ingredients
from ablate.run_ids.history import History
from ablate.spec import model_source
from ablate.spec.merge import Draft, finish, stack
from ablate.spec.model_source import ModelSource
from ablate.spec.settings import Layer
from ablate.spec.spec import Spec
from ablate.tasks.dataset import Dataset, load_dataset


@dataclass(frozen=True)
class Setup:
    arm: str
    cell: Cell
    draft: Draft
    config: RunConfig
    model: ModelSource
    dataset: Dataset
    code_aliases: list[CodeAlias]
    ingredients: dict[str, Any]

    def job(self, seed: int) -> Job:
        run_id = ingredients.run_id(self.ingredients, seed)
        return Job(
            run_id=run_id,
            seed=seed,
            config=self.config,
            model=self.model,
            code_aliases=self.code_aliases,
            hashed=self.ingredients,
        )


class SetupBuilder:
    """Builds setups, loading each model and each dataset only once."""

    def __init__(self, spec: Spec, has_gpus: bool) -> None:
        self._spec = spec
        self._has_gpus = has_gpus
        self.history = History(spec.out)
        self._models: dict[tuple[str, str | None], ModelSource] = {}
        self._datasets: dict[str, Dataset] = {}

    def draft(self, *layers: Layer) -> Draft:
        source = Origin(self._spec.entries["arms"].origin.source)
        return stack(self._spec.profile, [self._spec.base, *layers], source)

    def setup(self, arm: str, cell: Cell, layer: Layer, *extra_layers: Layer) -> Setup:
        """`extra_layers` are applied on top of the arm's own layers."""
        spec = self._spec
        draft = self.draft(layer, *spec.arms[arm].layers, *extra_layers, spec.overrides)
        baseline = self.draft(layer, *spec.arms[spec.baseline].layers, spec.overrides)
        config = finish(draft, baseline, self._has_gpus, spec.base.known)
        model, dataset = self._model(config, draft), self._dataset(config, draft)
        rewards = (*config.rewards, *config.eval.rewards)
        aliases = (  # Finding them parses the code of every stored run.
            self.history.code_aliases
            if config.plugins or any(isinstance(reward, FunctionReward) for reward in rewards)
            else []
        )
        run_ingredients = self.history.complete(config, ingredients.of_run(config, model, dataset, aliases))
        return Setup(arm, cell, draft, config, model, dataset, aliases, run_ingredients)

    def _model(self, config: RunConfig, draft: Draft) -> ModelSource:
        key = (config.model.path, config.model.revision)
        if key not in self._models:
            try:
                self._models[key] = model_source.locate(*key)
                if method := model_traits.quantisation(Path(self._models[key].folder)):
                    raise InputError(
                        f"{key[0]} is quantised with {method}, and cannot be trained. Use its bf16 or fp32 checkpoint."
                    )
            except InputError as error:
                raise error.at(draft.origin("model.path", "model.revision")) from None
        return self._models[key]

    def _dataset(self, config: RunConfig, draft: Draft) -> Dataset:
        key = repr((config.data, config.eval, config.rewards))
        if key not in self._datasets:
            try:
                self._datasets[key] = load_dataset(config)
            except InputError as error:
                raise error.at(draft.origin(*error.keys)) from None
        return self._datasets[key]


def flat_config(config: RunConfig) -> dict[str, Any]:
    sources = {"train", "validation", "eval"}
    settings = config.model_dump(mode="json", exclude={"tricks": True, "plugins": True, "data": sources})
    settings["data"] |= config.data.model_dump(mode="json", include=sources, exclude_defaults=True)
    settings["rewards"] = {reward.label: str(reward) for reward in config.rewards}
    settings["eval"]["rewards"] = ", ".join(map(str, config.eval.rewards))
    return flatten({"tricks": {trick.name: str(trick) for trick in config.recipe()}, **settings})


def differences(setup: Setup, other: Setup) -> list[Difference]:
    arm_config, other_config = flat_config(setup.config), flat_config(other.config)
    changed = [key for key in other_config | arm_config if arm_config.get(key) != other_config.get(key)]
    return [Difference(key=key, baseline=other_config.get(key), arm=arm_config.get(key)) for key in changed]
