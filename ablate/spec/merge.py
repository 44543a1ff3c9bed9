"""Merges the layers of settings for one arm in one cell into a validated run config."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ablate.config import WORKLOAD_KEYS, Prefix, RunConfig
from ablate.config.env import EnvConfig, Interface
from ablate.config.rewards import EnvReward
from ablate.config.sources import PLACES, Source
from ablate.environments.pool import describe
from ablate.errors import InputError, Origin, unknown
from ablate.recipe.preference import reads_file
from ablate.recipe.recipe import Recipe
from ablate.recipe.registry import Catalogue
from ablate.recipe.trick import Trick, Workload
from ablate.records.follow_up import ACCUMULATED
from ablate.spec.consistency import check_consistency, check_episodes, check_preferences
from ablate.spec.draft import Draft
from ablate.spec.profile import Profile
from ablate.spec.schedules import check_critic_is_used, check_limits, with_schedules
from ablate.spec.scoring import default_eval_rewards
from ablate.spec.settings import (
    ARGUMENT,
    DOTTED,
    KEYS,
    OPTION,
    RELATIVE_KEY,
    REWARD_KEYS,
    SECTIONS,
    SOURCE_KEYS,
    TRICK,
    Layer,
    Setting,
)
from ablate.spec.timing import Timing, split_timing
from ablate.values import FieldError, build


def stack(profile: Profile, layers: Sequence[Layer], source: Origin) -> Draft:
    """Merge the layers on top of the profile. Later layers override earlier ones."""
    conditions = {key: Setting(values[0], source) for key, values in profile.conditions.items()}
    for layer in layers:
        conditions |= layer.conditions
    settings: dict[str, Setting] = {}
    for layer in (*profile.layers({key: setting.value for key, setting in conditions.items()}), *layers):
        factories = [each["env.factory"] for each in (settings, layer.settings) if "env.factory" in each]
        if len(factories) == 2 and factories[0] != factories[1]:  # The arguments were meant for the earlier one.
            settings = {key: setting for key, setting in settings.items() if not key.startswith(ARGUMENT)}
        for key, setting in layer.settings.items():
            earlier = settings.pop(key, None)
            if key == RELATIVE_KEY and isinstance(setting.value, str):
                inherited = earlier.value if earlier else KEYS[key].default
                settings[key] = Setting(
                    math.ceil(inherited * int(setting.value.removesuffix("%")) / 100), setting.origin
                )
            elif key in ACCUMULATED and earlier:
                settings[key] = Setting([*earlier.value, *setting.value], setting.origin)
            else:
                settings[key] = merge_source(key, earlier, setting) if key in SOURCE_KEYS else setting
        _stack_tricks(settings, layer)
    from_profile = frozenset(settings).difference(*(layer.settings for layer in layers))
    return Draft(conditions, settings, source, from_profile)


def finish(draft: Draft, baseline: Draft, has_gpus: bool, known: Catalogue) -> RunConfig:
    """Validate the settings together, and resolve each `auto` value for the hardware that the runs will use."""
    (draft, env, interface), (baseline, _, _) = _with_environment(draft), _with_environment(baseline)
    for key, info in KEYS.items():
        if info.is_required() and draft.value(key) is None:
            raise InputError(f"{key} is not set. Set it in the sweep or in its profile.", draft.origin(key))
    check_limits(draft)
    prefix = None
    for (steps, phase), recipe in zip(draft.phases(), _recipes(draft), strict=True):
        parts = {"env": env, "interface": interface, "prefix": prefix}
        config = _phase_config(phase, recipe, baseline, has_gpus, known, parts)
        prefix = Prefix(steps=steps[-1], config=config)
    check_critic_is_used(config, draft)
    return with_schedules(config, draft)


def _phase_config(
    draft: Draft, recipe: Recipe, baseline: Draft, has_gpus: bool, known: Catalogue, parts: dict[str, Any]
) -> RunConfig:
    """`parts` are the fields of the config that do not come from `draft`."""
    values = {key: setting.value for key, setting in draft.settings.items() if key in KEYS}
    values |= {key: sources(key, draft.value(key), draft.origin(key)) for key in SOURCE_KEYS if key in values}
    if draft.value("train.device") == "auto":
        values["train.device"] = "cuda" if has_gpus else "cpu"
    if draft.value("train.precision") == "auto":
        values["train.precision"] = "bf16" if values["train.device"] == "cuda" else "fp32"
    # An arm that changes the training length limit or rewards is still evaluated like the baseline.
    values["eval.max_tokens"] = draft.value("eval.max_tokens") or baseline.value("rollout.max_tokens")
    values.setdefault("eval.rewards", default_eval_rewards(baseline))
    values[OPTION.rstrip(".")] = draft.under(OPTION)
    sections = {name: _section(name, values, draft) for name in SECTIONS} | parts
    plugins = {repr(plugin): plugin for trick in recipe if (plugin := known.homes.get(trick.name))}
    tricks = [trick.to_spec() for trick in recipe]
    rewards = [] if reads_file(recipe) else draft.value("rewards")
    config = RunConfig(tricks=tricks, plugins=list(plugins.values()), rewards=rewards, **sections)
    check_consistency(config, draft)
    check_episodes(config, draft.origin)
    check_preferences(config, draft)
    for trick in recipe:
        if reason := trick.misfit(config.workload()):
            origin = draft.origin(TRICK + trick.name, *_keys_behind_misfit(trick, config.workload()))
            raise InputError(f"{trick.name} cannot run: {reason}", origin)
    return config


def _with_environment(draft: Draft) -> tuple[Draft, EnvConfig, Interface | None]:
    """Load the environment and the tools, and let the environment supply the problems and the rewards that it has."""
    values = {key: setting.value for key, setting in draft.settings.items() if key in KEYS}
    env = _section("env", values | {"env.arguments": draft.under(ARGUMENT)}, draft)
    if not env.is_set:
        return draft, EnvConfig(), None
    origin = draft.origin("env.factory", "env.tools")
    if env.arguments and not env.factory:
        raise InputError("env.arguments is for env.factory, which is not set.", origin)
    try:
        interface = describe(env)
    except InputError as error:
        raise error.at(origin) from None
    is_gem = interface.form == "gem"
    replaced = [*SOURCE_KEYS * is_gem, *REWARD_KEYS * interface.gives_rewards]
    replaced = [] if "env.factory" in draft.from_profile else replaced
    settings = {key: x for key, x in draft.settings.items() if key not in draft.from_profile or key not in replaced}
    if env.factory and not (settings.get("data.train") and settings["data.train"].value):
        settings["data.train"] = Setting({"task": "seeds"}, origin)
    if interface.gives_rewards:
        rewards = settings.get("rewards", Setting([], origin))
        if not any(isinstance(reward, EnvReward) for reward in rewards.value):
            settings["rewards"] = replace(rewards, value=[EnvReward(), *rewards.value])
    if is_gem:
        settings.setdefault("eval.rewards", Setting([EnvReward()], origin))
    # Nobody wrote the implied settings, so they go first, where errors do not point to them.
    implied = {key: setting for key, setting in settings.items() if key not in draft.settings}
    return replace(draft, settings=implied | settings), env, interface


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
            present_names = ", ".join(present) or "no tricks"
            raise InputError(
                f"{setting.value} cannot be removed from an arm that has only: {present_names}.", setting.origin
            )


def _edit_tricks(settings: dict[str, Setting], layer: Layer) -> None:
    """Apply `tricks.*` keys, keeping the values of parameters that they do not name.

    Setting a parameter turns its trick on, unless the same layer turns the trick off.
    """
    for name in dict.fromkeys(key.partition(".")[0] for key in layer.edits):
        earlier = settings.pop(TRICK + name, None)
        if name in layer.edits and not layer.edits[name].value:
            continue
        edits = {key.partition(".")[2]: node for key, node in layer.edits.items() if key.partition(".")[0] == name}
        origin = list(edits.values())[-1].origin
        edits.pop("", None)
        parameters, timing = split_timing(layer.known.tricks[name], edits, earlier.timing if earlier else Timing())
        try:
            trick = layer.known.parse({name: (earlier.value.to_spec()[name] if earlier else {}) | parameters})
        except InputError as error:
            raise error.at(origin) from None
        settings[TRICK + name] = Setting(trick, origin, timing)


def merge_source(key: str, earlier: Setting | None, later: Setting) -> Setting:
    """Merge two settings for the same data source.

    A later source that gives a location replaces the earlier one. It only updates the earlier one if it gives no
    location, or gives the same kind of location through a dotted key such as `data.train.path`.
    """
    if not isinstance(later.value, dict):
        return later
    value = {name: part for name, part in later.value.items() if name != DOTTED}
    earlier_sources = (
        [] if not earlier or not earlier.value else earlier.value if key == "data.eval" else [earlier.value]
    )
    location_keys = value.keys() & PLACES
    is_update = earlier_sources and (
        not location_keys
        or (DOTTED in later.value and len(earlier_sources) == 1 and location_keys <= earlier_sources[0].keys())
    )
    merged = [source | value for source in earlier_sources] if is_update else [value]
    return Setting(merged if key == "data.eval" else merged[0], later.origin)


def sources(key: str, value: Any, origin: Origin) -> Source | list[Source] | None:
    try:
        if key == "data.eval":
            return [build(Source, parts) for parts in value or []]
        return None if value is None else build(Source, value)
    except InputError as error:
        raise error.at(origin) from None


def _section(name: str, values: dict[str, Any], draft: Draft) -> Any:
    section_values = {key.partition(".")[2]: value for key, value in values.items() if key.startswith(f"{name}.")}
    try:
        return build(SECTIONS[name], section_values)
    except FieldError as error:
        raise InputError(error.reason, draft.origin(f"{name}.{error.field}")) from None


def _recipes(draft: Draft) -> list[Recipe]:
    try:
        return draft.recipes()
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
