"""The one training loop, for every recipe, model and device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ablate.config import RunConfig, TrainConfig
from ablate.recipe.recipe import Recipe, critic_warmup, lagging, measured, needs
from ablate.recipe.tally import Tally
from ablate.records.metrics import SAMPLER_GAP
from ablate.records.run_folder import Outcome, RunFolder
from ablate.seeds import derive_seed
from ablate.train import diagnostics
from ablate.train.checkpointing import Checkpointer, Position
from ablate.train.distributed import World
from ablate.train.evaluation import Evaluator
from ablate.train.protocols import Learner
from ablate.train.rollouts.preparation import prepare
from ablate.train.rollouts.responder import Responder, Stopwatch
from ablate.train.rollouts.rollout import Collector, Rollout
from ablate.train.types import Batch, DivergedError, StaleWeightsError

ROUNDING_GAP = 1e-4


@dataclass(frozen=True)
class Loop:
    config: RunConfig
    seed: int
    world: World
    responder: Responder
    learner: Learner
    collector: Collector
    evaluator: Evaluator
    checkpointer: Checkpointer
    folder: RunFolder

    def run(self, resume_from: Path | None, first_metrics: dict[str, float]) -> Outcome:
        position = Position(tricks={trick.name: trick.first_state() for trick in self.config.recipe()})
        try:
            if resume_from:
                position = self.checkpointer.restore(resume_from)
                self._send_weights(held=True)
            else:
                self._record(0, first_metrics, Stopwatch(), last=False)
            while position.step < self.config.train.steps:
                position.step += 1
                if starved := self._step(position):
                    return Outcome("starved", f"At step {position.step} {starved}.")
                self.checkpointer.save_if_due(position)
        except DivergedError as error:
            return Outcome("diverged", f"At step {position.step} {error}.")
        return Outcome("finished")

    def _step(self, position: Position) -> str | None:
        """One rollout and its updates. Returns the reason if the batch could not be filled."""
        step, tally, watch = position.step, Tally(), Stopwatch()
        recipe = measured(self.config.recipe(), tally)
        batch = None
        with watch.phase("step"):
            rollout = self.collector.collect(position, recipe, watch)
            if not rollout.starved:
                reuse = self._can_reuse(rollout, position)
                self.responder.sampler.rest()
                with watch.phase("score"):
                    batch = self._prepare(rollout, recipe, position, tally, reuse=reuse)
                with watch.phase("update"):
                    self._learn(step, batch, recipe, tally, measure_gap=reuse)
                    if not any(lagging(recipe, step + 1).values()):
                        self.learner.hold()
                    self._send_weights(held=True)
        metrics = self._measure(step, rollout, batch, Tally.merged(self.world.gather(tally)))
        gap = metrics.get(SAMPLER_GAP, 0)
        if gap > self.responder.sampler.largest_gap and not any(lagging(recipe, step).values()):
            raise StaleWeightsError(f"the sampler's log-probabilities are {gap:.2g} from the learner's on average.")
        position.sampler_agrees = metrics.get(SAMPLER_GAP, math.inf) < ROUNDING_GAP
        position.tricks = {trick.name: trick.next_state(position.tricks[trick.name], metrics) for trick in recipe}
        self._record(step, metrics, watch, last=step == self.config.train.steps or rollout.starved is not None)
        if step == 1 or step in self.config.evaluation_steps():
            self._keep_samples(step, rollout)
        return rollout.starved

    def _can_reuse(self, rollout: Rollout, position: Position) -> bool:
        """Whether the sampler's log-probabilities and entropy may stand in for the learner's, which spares a pass."""
        recipe = self.config.recipe()
        return (
            position.sampler_agrees
            and self.config.train.precision == "fp32"
            and all(response.completion.entropy for response in rollout.responses)
            and not needs(recipe) & {"held_weights", "old_ref_kl"}
            and position.step > critic_warmup(recipe) + 1  # Until then, the KL from the reference must be exactly 0.
        )

    def _prepare(self, rollout: Rollout, recipe: Recipe, position: Position, tally: Tally, *, reuse: bool) -> Batch:
        sampler, sampling = self.responder.sampler, self.collector.sampling
        cut = sampling if sampler.renormalises and (sampling.top_k or sampling.top_p < 1) else None
        plain = {"max_tokens": sampling.max_tokens, "state": position.tricks}
        seed = derive_seed(self.seed, "advantages", position.step)
        for metric, value in lagging(recipe, position.step).items():
            tally.note(metric, value)
        return prepare(rollout, self.learner, recipe, cut, tally, reuse=reuse, seed=seed, **plain)

    def _learn(self, step: int, batch: Batch, recipe: Recipe, tally: Tally, *, measure_gap: bool) -> None:
        train = self.config.train
        networks = {}  # By the prefix of their metrics.
        if batch.returns is not None:
            networks["critic"] = self.learner.update_critic, learning_rate(train, step, train.critic_lr)
        if step > (waited := critic_warmup(recipe)):
            networks["update"] = self.learner.update, learning_rate(train, step, train.lr, waited)
        for index, rows in enumerate(minibatches(batch.groups, train, derive_seed(self.seed, "minibatches", step))):
            seed = derive_seed(self.seed, "update", step, index)
            minibatch = replace(batch.take(rows), seed=seed, is_fresh=index == 0)
            for prefix, (update, lr) in networks.items():
                done = {"lr": lr, **vars(update(minibatch, recipe, lr))}
                gap = done.pop("gap")
                if measure_gap and minibatch.is_fresh and prefix == "update":
                    tally.note(SAMPLER_GAP, gap)
                for name, value in done.items():
                    tally.note(f"{prefix}/{name}", value)

    def _measure(self, step: int, rollout: Rollout, batch: Batch | None, tally: Tally) -> dict[str, float]:
        metrics = rollout.metrics | tally.means()
        if batch is None:
            return metrics
        diagnosis = diagnostics.diagnose(rollout.sampled, batch, tally, self.responder.tokenizer)
        self.folder.append("diagnostics", [{"step": step, **diagnosis}])
        return metrics | diagnostics.as_metrics(diagnosis)

    def _record(self, step: int, metrics: dict[str, float], watch: Stopwatch, *, last: bool) -> None:
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise DivergedError(f"{name} is {value}")
        if last or step in self.config.evaluation_steps():
            with watch.phase("eval"):
                metrics = metrics | self._evaluate(step, last=last)
        self.folder.record_step(step, metrics | watch.seconds)

    def _evaluate(self, step: int, *, last: bool) -> dict[str, float]:
        """With the current weights, even where the sampler lags."""
        if not self.config.copies().held:
            return self.evaluator.evaluate(step, last=last)
        self._send_weights(held=False)
        metrics = self.evaluator.evaluate(step, last=last)
        self._send_weights(held=True)
        return metrics

    def _send_weights(self, *, held: bool) -> None:
        self.responder.sampler.load(self.learner.weights(held=held))

    def _keep_samples(self, step: int, rollout: Rollout) -> None:
        # The first response of each of the first groups: chosen without a look at the score.
        rows = range(0, len(rollout.responses), self.config.rollout.group_size)[: self.config.log.samples]
        self.folder.append(
            "samples",
            (
                {"step": step, **rollout.responses[row].to_record(), "reward": float(rollout.totals[row])}
                for row in rows
            ),
        )


def minibatches(groups: torch.Tensor, config: TrainConfig, seed: int) -> Iterator[list[int]]:
    """The rows of each update. Every epoch deals the whole groups out anew."""
    rng = np.random.default_rng(seed)
    for _ in range(config.epochs):
        for dealt in np.array_split(rng.permutation(groups.unique().numpy()), config.minibatches):
            yield torch.isin(groups, torch.from_numpy(dealt)).nonzero()[:, 0].tolist()


def learning_rate(config: TrainConfig, step: int, full: float, waited: int = 0) -> float:
    """Steps count from 1, and the schedule starts after `waited` of them. None has a rate of 0."""
    step, steps = step - waited, config.steps - waited
    if step <= config.warmup:
        return full * step / config.warmup
    if config.schedule == "constant":
        return full
    return full * (1 + math.cos(math.pi * (step - config.warmup - 1) / (steps - config.warmup))) / 2
