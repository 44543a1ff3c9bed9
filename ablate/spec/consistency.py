"""Refuses settings that are valid alone, but not together."""

from collections.abc import Callable

from ablate.config import RunConfig
from ablate.config.rewards import READS_THE_ANSWER, EnvReward
from ablate.errors import InputError, Origin
from ablate.recipe.preference import example_kind, reads_file
from ablate.recipe.recipe import needs
from ablate.recipe.slots import GroupFilter
from ablate.spec.draft import Draft
from ablate.spec.settings import (
    REWARD_KEYS,
    SOURCE_KEYS,
)


def check_consistency(config: RunConfig, draft: Draft) -> None:
    prompts, minibatches = config.rollout.prompts, config.train.minibatches
    if prompts % minibatches:
        nearest = min(
            (n for n in range(1, min(prompts, 4096) + 1) if prompts % n == 0), key=lambda n: abs(n - minibatches)
        )
        raise InputError(
            f"{prompts} prompts (rollout.prompts) do not divide into {minibatches} mini-batches (train.minibatches) "
            f"of whole groups. Try train.minibatches={nearest}.",
            draft.origin("rollout.prompts", "train.minibatches"),
        )
    if unused := [
        key for key in ("lora.alpha", "lora.targets") if key in draft.settings and "lora.rank" not in draft.settings
    ]:
        raise InputError("LoRA is off until lora.rank is set.", draft.origin(*unused))
    tensor_parallel = config.rollout.tensor_parallel
    if tensor_parallel > 1 and (config.rollout.engine != "vllm" or config.sampling_ranks % tensor_parallel):
        ranks = "rollout.ranks" if config.rollout.ranks else "train.ranks"
        raise InputError(
            f"rollout.tensor_parallel={tensor_parallel} needs rollout.engine=vllm, and {ranks} to be a multiple of it.",
            draft.origin("rollout.tensor_parallel", "rollout.engine", ranks),
        )
    train = config.train
    if train.ranks % train.sequence_parallel:
        raise InputError(
            f"train.sequence_parallel={train.sequence_parallel} must divide train.ranks, which is {train.ranks}.",
            draft.origin("train.sequence_parallel", "train.ranks"),
        )
    if train.runs_per_gpu > 1 and (config.processes > 1 or config.rollout.engine != "torch"):
        raise InputError(
            "only runs with one process and rollout.engine=torch can share a GPU.",
            draft.origin("train.runs_per_gpu", "train.ranks", "rollout.ranks", "rollout.engine"),
        )
    if config.rollout.engine == "vllm" and any(
        0 < section.temperature < 0.01 or section.temperature > 2 for section in (config.rollout, config.eval)
    ):
        origin = draft.origin("rollout.temperature", "eval.temperature")
        raise InputError("with vLLM, a temperature must be 0, or from 0.01 to 2.", origin)
    for key in config.learning_rate_keys():
        if draft.value(key) * config.train.weight_decay >= 1:
            origin = draft.origin(key, "train.weight_decay")
            raise InputError(f"{key} x train.weight_decay is at least 1, which would erase the weights.", origin)


def check_episodes(config: RunConfig, origin_of: Callable[..., Origin]) -> None:
    """`origin_of` says where the last of some keys was set."""
    data, interface = config.data, config.interface
    sources = [data.train], [data.validation] if data.validation else [], data.eval
    for key, key_sources in zip(SOURCE_KEYS, sources, strict=True):
        for source in key_sources:
            if source.task == "seeds" and not config.env.factory:
                raise InputError("the task `seeds` needs an env.factory to reset.", origin_of(key))
            if source.task != "seeds" and interface and interface.form == "gem":
                message = f"{config.env.factory} has GEM's form, so it makes its own problems. Remove {key}."
                raise InputError(message, origin_of(key))
    for key, rewards in zip(REWARD_KEYS, (config.rewards, config.eval.rewards), strict=True):
        for reward in rewards:
            if isinstance(reward, EnvReward) and not (interface and interface.gives_rewards):
                message = f"{key} has `env`, which needs an env.factory in GEM's form or with a `get_reward` method."
                raise InputError(message, origin_of(key, "env.factory"))
            if isinstance(reward, READS_THE_ANSWER) and data.train.task == "seeds":
                raise InputError(
                    f"the reward {reward.label} checks an answer, but reset seeds have none. Set data.train, or give "
                    f"{config.env.factory} a `get_reward` method, or set {key} to a function.",
                    origin_of(key, "env.factory"),
                )


def check_preferences(config: RunConfig, draft: Draft) -> None:
    recipe, tricks = config.recipe(), list(draft.tricks())
    if config.env.is_set and (config.scores_examples or config.eval.kl):
        origin = draft.origin("env.factory", "env.tools", "eval.kl", *tricks)
        raise InputError("preference recipes and eval.kl need single responses, but this run plays episodes.", origin)
    if example_kind(recipe) and config.rollout.lag and (reads_file(recipe) or "held_weights" in needs(recipe)):
        origin = draft.origin("rollout.lag", *tricks)
        raise InputError("rollout.lag applies only to a run that samples from its current weights.", origin)
    if reads_file(recipe) and (filters := [trick.name for trick in recipe if isinstance(trick, GroupFilter)]):
        message = f"{filters[0]} replaces sampled groups, but this arm reads its responses from a file."
        raise InputError(message, draft.origin(*tricks))
    if "mismatched" in needs(recipe) and config.rollout.prompts < 2 * config.train.minibatches:
        raise InputError(
            "KTO estimates its KL term from mismatched prompts and responses, so a mini-batch needs at least 2 "
            "prompts. Raise rollout.prompts, or lower train.minibatches.",
            draft.origin("rollout.prompts", "train.minibatches", *tricks),
        )
    if not config.eval.rewards and not reads_file(recipe) and "rewards" not in draft.settings:
        raise InputError(
            "this arm samples its own responses, so it needs `rewards` to score them, and the data has no answers.",
            draft.origin("rewards", *tricks),
        )
