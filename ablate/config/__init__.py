"""The configuration of one run: everything that describes it except its seed.

The run id omits every key that has its default value. A default must therefore never change, and a new key's default
must preserve the behaviour from before the key existed.
"""

import json
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic import Field

from ablate.config.env import EnvConfig, Interface
from ablate.config.rewards import DEFAULT_REWARDS, Reward
from ablate.config.sections import DataConfig as DataConfig
from ablate.config.sections import EvalConfig, LogConfig, ModelConfig, RolloutConfig
from ablate.config.sections import LoraConfig as LoraConfig
from ablate.config.train import TrainConfig as TrainConfig
from ablate.config.types import Many
from ablate.recipe.inputs import REFERENCE_INPUTS
from ablate.recipe.plugins import Plugin
from ablate.recipe.preference import example_kind, ranks_groups
from ablate.recipe.prompts import replay_trick
from ablate.recipe.recipe import Recipe, critic_warmup, lagging, needs, replaces_old_policy
from ablate.recipe.registry import Catalogue
from ablate.recipe.schedule import Schedule
from ablate.recipe.trick import Trick, Workload
from ablate.values import Value


class Copies(NamedTuple):
    """How many copies of the model's weights a run keeps: trained, frozen, and held for a lagging sampler.

    The reference and the starting model are one frozen copy, unless the reference is reset.
    """

    trained: int
    reference: int
    held: int


WORKLOAD_KEYS = {
    "group_size": ("rollout.group_size",),
    "max_tokens": ("rollout.max_tokens", "env.max_turns", "env.max_tokens"),
    "updates": ("train.minibatches", "train.epochs"),
    "responses": ("rollout.prompts", "rollout.group_size"),
    "steps": ("train.steps",),
    "reward_weights": ("rewards",),
    "sampler_differs": ("rollout.lag", "rollout.engine", "train.precision"),
    "max_turns": ("env.factory", "env.tools", "env.max_turns"),
    "keeps_history": ("env.history",),
    "plays_episodes": ("env.factory", "env.tools"),
    "has_sampler_logp": ("rollout.engine", "rollout.top_k", "rollout.top_p"),
}
"""The config keys that determine each field of `RunConfig.workload()`."""


class Prefix(Value):
    """The settings under which a run makes its first steps."""

    steps: Many
    config: "RunConfig"


class RunConfig(Value):
    model: ModelConfig
    data: DataConfig
    tricks: list[dict[str, dict[str, Any]]] = Field(default=[])
    schedules: dict[str, dict[str, Schedule]] = Field(default={})
    """By trick and parameter. `tricks` has each of these parameters at its `from` value."""
    plugins: list[Plugin] = Field(default=[])
    """The plug-ins that define any of `tricks`."""
    rewards: list[Reward] = Field(default=DEFAULT_REWARDS)
    env: EnvConfig = EnvConfig()
    interface: Interface | None = None
    """Set if the run plays multi-turn episodes."""
    lora: LoraConfig = LoraConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()
    prefix: Prefix | None = None
    """Set by `branch_at` and by a trick's `start_at` or `stop_at`. The other fields apply to the steps after it."""

    def phases(self) -> "list[RunConfig]":
        """The configs that the run follows, in order."""
        return [*(self.prefix.config.phases() if self.prefix else []), self]

    def spans(self) -> "list[tuple[RunConfig, range]]":
        """Each phase, with the steps that it makes."""
        phases = self.phases()
        ends = [0, *(phase.prefix.steps for phase in phases if phase.prefix), self.train.steps]
        return [(phase, range(start + 1, end + 1)) for phase, (start, end) in zip(phases, pairwise(ends), strict=True)]

    def at(self, step: int) -> "RunConfig":
        """The phase that makes this step. Steps count from 1."""
        return self.prefix.config.at(step) if self.prefix and step <= self.prefix.steps else self

    def branched_from(self, trunk: "RunConfig", steps: int) -> "RunConfig":
        """This config, with its first `steps` replaced by those of `trunk`."""
        if self.prefix and self.prefix.steps > steps:
            prefix = Prefix(steps=self.prefix.steps, config=self.prefix.config.branched_from(trunk, steps))
        elif self.model_copy(update={"prefix": (head := trunk.at(steps)).prefix}) == head:
            return head
        else:
            prefix = Prefix(steps=steps, config=head)
        return self.model_copy(update={"prefix": prefix})

    def start_of(self, trick: Trick) -> int:
        """The number of steps that the run makes before this trick of its last phase starts, with its schedules."""
        if not self.prefix:
            return 0
        before = self.prefix.config
        continues = trick in before.recipe() and before.schedules.get(trick.name) == self.schedules.get(trick.name)
        return before.start_of(trick) if continues else self.prefix.steps

    def critic_only_until(self) -> int:
        """The last step of the critic's warm-up, which counts from the step at which the run got a critic."""
        if not (warmup := critic_warmup(self.recipe())):
            return 0
        phase = self
        while phase.prefix and "values" in needs(phase.prefix.config.recipe()):
            phase = phase.prefix.config
        return warmup + (phase.prefix.steps if phase.prefix else 0)

    def weights_age(self, step: int) -> int:
        """The number of steps by which the weights that this step samples from lag the learner's.

        A phase can use only the old weights that the phase before it kept, so a larger lag builds up step by step.
        """
        first_step = self.prefix.steps + 1 if self.prefix else 1
        first_age = self.prefix.config.weights_age(min(step, first_step)) if self.prefix else 0
        if step < first_step:
            return first_age
        if self.rollout.lag:
            return min(self.rollout.lag, first_age + step - first_step)
        fresh_steps = (n for n in range(step, first_step - 1, -1) if not any(lagging(self.recipe_at(n), n).values()))
        return step - next(fresh_steps, first_step - first_age)

    def recipe(self) -> Recipe:
        """This phase's recipe, with each scheduled parameter at its `from` value."""
        return _compose_cached(self.model_dump_json(include={"tricks", "plugins"}), ())

    def recipe_at(self, step: int) -> Recipe:
        """This phase's recipe, with the values that its schedules give to this step. Steps count from 1."""
        return _compose_cached(self.model_dump_json(include={"tricks", "plugins"}), self._values_at(step))

    def scheduled_values(self, step: int) -> dict[str, float]:
        """The value of each of this phase's scheduled parameters, by the name of its metric."""
        return {f"schedule/{name}.{parameter}": float(value) for name, parameter, value in self._values_at(step)}

    def _values_at(self, step: int) -> tuple[tuple[str, str, float], ...]:
        return tuple(
            (name, parameter, schedule.value_at(step))
            for name, schedules in self.schedules.items()
            for parameter, schedule in schedules.items()
        )

    def needs(self) -> frozenset[str]:
        """What the tricks of any phase need, and `start` if an evaluation compares the policy with where it began."""
        needed = frozenset().union(*(needs(phase.recipe()) for phase in self.phases()))
        compares = any(phase.measures_kl or phase.scores_examples for phase in self.phases())
        return needed | {"start"} if compares and "reward_head" not in needed else needed

    @property
    def trains_reward_model(self) -> bool:
        return "reward_head" in needs(self.recipe())

    @property
    def scores_examples(self) -> bool:
        """Whether evaluations score the held-out examples, if there are any."""
        return example_kind(self.recipe()) is not None or not self.eval.rewards

    @property
    def measures_kl(self) -> bool:
        return not self.trains_reward_model and (self.scores_examples if self.eval.kl is None else self.eval.kl)

    def copies(self) -> Copies:
        needed = self.needs()
        held = max(int("held_weights" in needed), *(phase.rollout.lag for phase in self.phases()))
        reference, start = bool(needed & REFERENCE_INPUTS), "start" in needed
        frozen = reference + start if "reference_reset" in needed else int(reference or start)
        return Copies(1 + ("values" in needed), frozen, held)

    def learning_rate_keys(self) -> tuple[str, ...]:
        """One key for each model that the run trains."""
        return ("train.lr", "train.critic_lr")[: self.copies().trained]

    def stored_floats(self, moments: int) -> int:
        """The number of floats stored per model parameter, summed over all ranks.

        `moments` is the number of extra floats per trained parameter: its gradient, the optimizer's state, or both.
        """
        trained, reference, held = self.copies()
        return 1 + (1 + moments) * (trained - 1) if self.lora.rank else (1 + moments) * trained + reference + held

    @property
    def samples_from_a_copy(self) -> bool:
        """Whether the sampler needs its own copy of the weights.

        Sharded ranks sample for different lengths of time, so each needs full weights. A lagging sampler needs old
        weights, and LoRA needs merged ones.
        """
        return bool(self.train.sharded or self.copies().held or self.lora.rank)

    @property
    def needs_process_group(self) -> bool:
        return self.train.sharded or self.rollout.engine == "vllm" or self.rollout.ranks > 0

    @property
    def processes(self) -> int:
        """The learner's ranks, followed by the sampler's if it has any. On GPUs, each takes one."""
        return self.train.ranks + self.rollout.ranks

    def name_of_rank(self, process: int) -> str:
        return f"rank {process}" + " (a sampler)" * (process >= self.train.ranks)

    @property
    def sampling_ranks(self) -> int:
        return self.rollout.ranks or self.train.ranks

    @property
    def batch_shares(self) -> int:
        """The number of parts that a batch of responses is split into.

        The other rows of a part affect rounding, and a reward function may read them. So fewer sampler ranks keep the
        parts that the learner's ranks would have had.
        """
        return max(self.rollout.ranks, self.train.ranks) // self.rollout.tensor_parallel

    @property
    def episode_tokens(self) -> int:
        """The limit on a training episode's length, which tricks read as `max_tokens`."""
        if not self.env.is_set:
            return self.rollout.max_tokens
        return self.env.max_tokens or self.env.max_turns * self.rollout.max_tokens

    def is_bit_exact(self) -> bool:
        """Whether a rerun on the same machine gives bit-identical numbers."""
        return self.train.device == "cpu" and self.rollout.engine == "torch"

    def workload(self) -> Workload:
        rollout, train = self.rollout, self.train
        updates, responses = train.minibatches * train.epochs, rollout.prompts * rollout.group_size
        weights = tuple(reward.weight for reward in self.rewards)
        lags = rollout.lag > 0 or "held_weights" in needs(self.recipe())
        off_policy = lags or rollout.engine != "torch" or train.precision != "fp32", replaces_old_policy(self.recipe())
        episodes = (self.env.max_turns, self.env.history == "all") if self.env.is_set else (1, True)
        sizes = rollout.group_size, self.episode_tokens, updates, responses, train.steps
        has_logp = rollout.engine == "torch" or not rollout.cuts_vocabulary
        replays = replay_trick(self.recipe()) is not None
        known = *sizes, weights, *off_policy, *episodes, ranks_groups(self.recipe()), self.env.is_set, has_logp
        return Workload(*known, replays=replays)

    def evaluation_steps(self) -> list[int]:
        """The steps after which the policy is evaluated. Step 0 is the untrained policy."""
        return [*range(0, self.train.steps, self.eval.every), self.train.steps]


Prefix.model_rebuild()


@lru_cache(maxsize=4096)
def _compose_cached(recipe_json: str, scheduled: tuple[tuple[str, str, float], ...]) -> Recipe:
    """Cached because a large plan composes the same few recipes thousands of times."""
    content = json.loads(recipe_json)
    for name, parameter, value in scheduled:
        next(trick[name] for trick in content["tricks"] if name in trick)[parameter] = value
    return Catalogue(map(Plugin.model_validate, content["plugins"])).compose(content["tricks"])
