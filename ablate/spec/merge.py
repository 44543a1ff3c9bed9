"""Stack the layers of one arm in one cell into a checked config."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ablate.config import WORKLOAD_KEYS, RunConfig
from ablate.config.rewards import READS_THE_ANSWER, Reward
from ablate.config.sources import PLACES, Source
from ablate.errors import InputError, Origin, unknown
from ablate.recipe.recipe import Recipe
from ablate.recipe.registry import Catalogue
from ablate.recipe.trick import Trick, Workload
from ablate.spec.profile import Profile
from ablate.spec.settings import DOTTED, KEYS, OPTION, RELATIVE_KEY, SECTIONS, SOURCE_KEYS, TRICK, Layer, Setting
from ablate.values import FieldError, build


@dataclass(frozen=True)
class Draft:
    """Settings by dotted key, the latest last. A trick is at `tricks.NAME`."""

    conditions: dict[str, Setting]
    settings: dict[str, Setting]
    source: Origin

    def value(self, key: str) -> Any:
        if setting := self.conditions.get(key) or self.settings.get(key):
            return setting.value
        return KEYS[key].default if key in KEYS and not KEYS[key].is_required() else None

    def tricks(self) -> dict[str, Trick]:
        return {key: setting.value for key, setting in self.settings.items() if key.startswith(TRICK)}

    def origin(self, *keys: str) -> Origin:
        """Where the last of these keys was set: the likeliest place of a mistake in how they combine."""
        return next((setting.origin for key, setting in reversed(self.settings.items()) if key in keys), self.source)


def stack(profile: Profile, layers: Sequence[Layer], source: Origin) -> Draft:
    """Later layers win, and all of them win over the profile."""
    conditions = {key: Setting(values[0], source) for key, values in profile.conditions.items()}
    for layer in layers:
        conditions |= layer.conditions
    settings: dict[str, Setting] = {}
    for layer in (*profile.layers({key: setting.value for key, setting in conditions.items()}), *layers):
        for key, setting in layer.settings.items():
            earlier = settings.pop(key, None)
            if key == RELATIVE_KEY and isinstance(setting.value, str):
                whole = earlier.value if earlier else KEYS[key].default
                settings[key] = Setting(math.ceil(whole * int(setting.value.removesuffix("%")) / 100), setting.origin)
                continue
            settings[key] = merge_source(key, earlier, setting) if key in SOURCE_KEYS else setting
        _stack_tricks(settings, layer)
    return Draft(conditions, settings, source)


def finish(draft: Draft, baseline: Draft, has_gpus: bool, known: Catalogue) -> RunConfig:
    """Check the settings against each other, and replace each `auto` by what it means where the runs will go."""
    for key, info in KEYS.items():
        if info.is_required() and draft.value(key) is None:
            raise InputError(f"{key} is not set, by the sweep or by its profile.", draft.origin(key))
    values = {key: setting.value for key, setting in draft.settings.items() if key in KEYS}
    values |= {key: sources(key, draft.value(key), draft.origin(key)) for key in SOURCE_KEYS if key in values}
    if draft.value("train.device") == "auto":
        values["train.device"] = "cuda" if has_gpus else "cpu"
    if draft.value("train.precision") == "auto":
        values["train.precision"] = "bf16" if values["train.device"] == "cuda" else "fp32"
    # An arm that changes the training limit or reward is still evaluated like the baseline.
    values["eval.max_tokens"] = draft.value("eval.max_tokens") or baseline.value("rollout.max_tokens")
    values.setdefault("eval.rewards", judges(baseline.value("rewards")))
    options = {key.removeprefix(OPTION): each.value for key, each in draft.settings.items() if key.startswith(OPTION)}
    values[OPTION.rstrip(".")] = dict(sorted(options.items()))
    recipe = _recipe(draft)
    sections: dict[str, Any] = {name: _section(name, values, draft) for name in SECTIONS}
    plugins = {repr(home): home for trick in recipe if (home := known.homes.get(trick.name))}
    tricks = [trick.to_spec() for trick in recipe]
    config = RunConfig(tricks=tricks, plugins=list(plugins.values()), rewards=draft.value("rewards"), **sections)
    _check_shape(config, draft)
    for trick in recipe:
        if reason := trick.misfit(config.workload()):
            place = draft.origin(TRICK + trick.name, *_keys_behind_misfit(trick, config.workload()))
            raise InputError(f"{trick.name} cannot run: {reason}", place)
    return config


def judges(rewards: list[Reward]) -> list[Reward]:
    """What evaluation uses unless it is told: the one reward that checks the answer, or else all of them."""
    checks: list[Reward] = [reward for reward in rewards if isinstance(reward, READS_THE_ANSWER)]
    if len(checks) == 1:
        return [checks[0].model_copy(update={"weight": 1.0})]
    return (
        [rewards[0].model_copy(update={"weight": math.copysign(1, rewards[0].weight)})]
        if len(rewards) == 1
        else rewards
    )


def _stack_tricks(settings: dict[str, Setting], layer: Layer) -> None:
    if layer.recipe is not None:
        for key in [key for key in settings if key.startswith(TRICK)]:
            del settings[key]
        settings |= {TRICK + setting.value.name: setting for setting in layer.recipe}
    for setting in layer.tricks:
        settings.pop(TRICK + setting.value.name, None)
        settings[TRICK + setting.value.name] = setting
    _edit_tricks(settings, layer)
    for setting in layer.without:
        if settings.pop(TRICK + setting.value, None) is None:
            present = [key.removeprefix(TRICK) for key in settings if key.startswith(TRICK)]
            if setting.value not in layer.known.tricks:
                raise InputError(unknown("trick", setting.value, present or layer.known.tricks), setting.origin)
            own = ", ".join(present) or "no tricks"
            raise InputError(f"{setting.value} cannot be removed from an arm that has only: {own}.", setting.origin)


def _edit_tricks(settings: dict[str, Setting], layer: Layer) -> None:
    """A trick keeps the parameters that are not named. Setting one turns it on, unless this layer turns it off."""
    for name in dict.fromkeys(key.partition(".")[0] for key in layer.edits):
        earlier = settings.pop(TRICK + name, None)
        if name in layer.edits and not layer.edits[name].value:
            continue
        own = {key.partition(".")[2]: edit for key, edit in layer.edits.items() if key.partition(".")[0] == name}
        parameters = earlier.value.to_spec()[name] if earlier else {}
        origin = list(own.values())[-1].origin
        try:
            trick = layer.known.parse({name: parameters | {key: edit.value for key, edit in own.items() if key}})
        except InputError as error:
            raise error.at(origin) from None
        settings[TRICK + name] = Setting(trick, origin)


def merge_source(key: str, earlier: Setting | None, later: Setting) -> Setting:
    """A source that names its place replaces the one before. Otherwise, and as `data.train.path`, it amends it."""
    if not isinstance(later.value, dict):
        return later
    value = {name: part for name, part in later.value.items() if name != DOTTED}
    before = [] if not earlier or not earlier.value else earlier.value if key == "data.eval" else [earlier.value]
    places = value.keys() & PLACES
    amends = before and (not places or (DOTTED in later.value and len(before) == 1 and places <= before[0].keys()))
    merged = [each | value for each in before] if amends else [value]
    return Setting(merged if key == "data.eval" else merged[0], later.origin)


def sources(key: str, value: Any, origin: Origin) -> Source | list[Source] | None:
    try:
        if key == "data.eval":
            return [build(Source, parts) for parts in value or []]
        return None if value is None else build(Source, value)
    except InputError as error:
        raise error.at(origin) from None


def _section(name: str, values: dict[str, Any], draft: Draft) -> Any:
    own = {key.partition(".")[2]: value for key, value in values.items() if key.startswith(f"{name}.")}
    try:
        return build(SECTIONS[name], own)
    except FieldError as error:
        raise InputError(error.reason, draft.origin(f"{name}.{error.field}")) from None


def _recipe(draft: Draft) -> Recipe:
    try:
        return Recipe(draft.tricks().values())
    except InputError as error:
        raise error.at(draft.origin(*error.keys)) from None


def _keys_behind_misfit(trick: Trick, workload: Workload) -> list[str]:
    """The config keys that `trick.misfit` depends on, found by watching which fields it reads."""
    keys: list[str] = []

    class WatchedWorkload(Workload):
        def __getattribute__(self, name: str) -> Any:
            keys.extend(WORKLOAD_KEYS.get(name, ()))
            return super().__getattribute__(name)

    trick.misfit(WatchedWorkload(**vars(workload)))
    return keys


def _check_shape(config: RunConfig, draft: Draft) -> None:
    prompts, minibatches = config.rollout.prompts, config.train.minibatches
    if prompts % minibatches:
        nearest = min(
            (n for n in range(1, min(prompts, 4096) + 1) if prompts % n == 0), key=lambda n: abs(n - minibatches)
        )
        raise InputError(
            f"{prompts} prompts (rollout.prompts) do not divide into {minibatches} mini-batches (train.minibatches) of "
            f"whole groups. train.minibatches={nearest} would do.",
            draft.origin("rollout.prompts", "train.minibatches"),
        )
    if unused := [
        key for key in ("lora.alpha", "lora.targets") if key in draft.settings and "lora.rank" not in draft.settings
    ]:
        raise InputError("LoRA is off until lora.rank is set.", draft.origin(*unused))
    parallel = config.rollout.tensor_parallel
    if parallel > 1 and (config.rollout.engine != "vllm" or config.train.ranks % parallel):
        raise InputError(
            f"rollout.tensor_parallel={parallel} needs rollout.engine=vllm, and train.ranks to be a multiple of it.",
            draft.origin("rollout.tensor_parallel", "rollout.engine", "train.ranks"),
        )
    if config.rollout.engine == "vllm" and any(
        0 < each.temperature < 0.01 or each.temperature > 2 for each in (config.rollout, config.eval)
    ):
        place = draft.origin("rollout.temperature", "eval.temperature")
        raise InputError("with vLLM, a temperature must be 0, or from 0.01 to 2.", place)
    for key in ("train.lr", "train.critic_lr")[: config.copies().trained]:
        if draft.value(key) * config.train.weight_decay >= 1:
            place = draft.origin(key, "train.weight_decay")
            raise InputError(f"{key} x train.weight_decay is at least 1, which would erase the weights.", place)
