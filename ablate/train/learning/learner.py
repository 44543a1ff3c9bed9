"""The policy, and any reference and critic, in one process or sharded over the ranks."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import GenerationConfig, PreTrainedModel

from ablate.config import LoraConfig, TrainConfig
from ablate.recipe.inputs import REFERENCE_INPUTS
from ablate.recipe.recipe import Recipe, rows_with_a_gradient
from ablate.train.distributed import World
from ablate.train.learning import sharding
from ablate.train.learning.batching import micro_batches
from ablate.train.learning.lora import Adapter, Unadapted
from ablate.train.learning.optimizer import Optimizer
from ablate.train.learning.packing import Tokens
from ablate.train.learning.policy import Policy
from ablate.train.learning.value_model import ValueModel
from ablate.train.types import Batch, DivergedError, Sampling, Scores, TokenIds, Update

ALONE = World()


class TorchLearner:
    """Every rank is given the whole batch and works on its share. The results are the same on all of them."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: TrainConfig,
        temperature: float,
        needs: frozenset[str] = frozenset(),
        world: World = ALONE,
        lora: LoraConfig | None = None,
    ) -> None:
        self._model = model
        self._config = config
        self._needs = needs
        self._world = world
        self._device = torch.device(config.device)
        self._policy = Policy(model, temperature, config.precision)
        self._critic = None
        if "values" in needs:
            self._critic = ValueModel(model, config.precision)
            sharding.place(self._critic, config)
            self._critic_optimizer = Optimizer(self._critic, config, world)
        self._adapter = Adapter(model, lora) if lora and lora.rank else None
        self._reference: Policy | Unadapted | None = None
        if needs & REFERENCE_INPUTS and self._adapter:
            self._reference = Unadapted(self._policy, self._adapter)
        elif needs & REFERENCE_INPUTS:
            self._reference = copy.deepcopy(self._policy).requires_grad_(False)
            sharding.place(self._reference, config)
        sharding.place(self._policy, config)
        self._optimizer = Optimizer(model, config, world)
        self._held: dict[str, Tensor] = {}
        self.hold()

    @torch.no_grad()
    def score(
        self,
        prompts: Sequence[TokenIds],
        responses: Sequence[TokenIds],
        cut: Sampling | None = None,
        *,
        policy: bool = True,
    ) -> Scores:
        columns: dict[str, Tensor] = {}
        if not (policy or self._reference or self._critic):
            return Scores()
        for rows, tokens in self._passes(prompts, responses, range(len(prompts))):
            found = {}
            if policy:
                found = self._policy(tokens, entropy=True, cut=cut, reference=self._compared(tokens, "old_ref_kl"))
            if self._reference:
                found["ref_logp"] = self._reference(tokens)["logp"]
            if self._critic:
                found["values"] = self._critic(tokens)
            columns = columns or {name: torch.zeros(len(responses), max(map(len, responses))) for name in found}
            for name in found if rows else ():
                columns[name][rows, : tokens.width] = found[name].cpu()
        self._release()
        return Scores(**{name: self._world.sum(column) for name, column in columns.items()})

    def update(self, minibatch: Batch, recipe: Recipe, lr: float) -> Update:
        gaps: list[Tensor] = []

        def loss(tokens: Tokens, part: Batch, weights: Tensor) -> Tensor:
            current = self._policy(tokens, entropy="entropy" in self._needs, reference=self._compared(tokens, "ref_kl"))
            logp, old = current["logp"], part.old_logp.to(self._device)
            if part.is_fresh:  # Only then do both sides have the same weights.
                gaps.append((logp.detach() - old[: len(logp), : tokens.width])[tokens.mask].abs())
            if len(logp) < len(old):  # The rest add nothing to the loss, and are there to be counted in its metrics.
                logp = torch.cat([pad(logp, (0, old.shape[1] - tokens.width)), old[len(logp) :]])
            if part.is_fresh:  # Left to rounding, |logp - old_logp| would have a whole gradient of a random sign.
                logp = old + (logp - logp.detach())
            return recipe.loss(**current | {"logp": logp}, **part.inputs(), weights=weights)

        weights = recipe.weights(**minibatch.inputs())
        useful = rows_with_a_gradient(recipe, minibatch.advantages, weights)
        done = self._descend("the", self._optimizer, loss, minibatch, weights, useful, lr)
        if not minibatch.is_fresh:
            return done
        total, count = map(
            sum, zip(*self._world.gather((float(torch.cat(gaps).sum()), sum(map(len, gaps)))), strict=True)
        )
        return replace(done, gap=total / count)

    def update_critic(self, minibatch: Batch, recipe: Recipe, lr: float) -> Update:
        def loss(tokens: Tokens, part: Batch, weights: Tensor) -> Tensor:
            assert self._critic
            return recipe.value_loss(self._critic(tokens), **part.inputs(), weights=weights)

        weights, every = recipe.weights(**minibatch.inputs()), range(len(minibatch.prompts))
        return self._descend("the critic's", self._critic_optimizer, loss, minibatch, weights, every, lr)

    def hold(self) -> None:
        if "held_weights" in self._needs:
            self._held = {name: x.detach().clone() for name, x in self._model.named_parameters() if x.requires_grad}

    def weights(self, *, held: bool = False) -> Iterable[tuple[str, Tensor]]:
        named = dict(self._model.named_parameters()) | (self._held if held else {})
        if self._adapter:
            return self._adapter.merged(named)
        return ((name, sharding.whole(weight)) for name, weight in named.items())

    def state(self) -> dict[str, Tensor]:
        parts = {"held": self._held, "critic": self._critic_optimizer.state() if self._critic else {}}
        return self._optimizer.state() | {f"{part}/{name}": own[name] for part, own in parts.items() for name in own}

    def save(self, folder: Path) -> None:
        tensors = self._model.state_dict(keep_vars=True)
        first: dict[int, str] = {}  # By identity, so that tied weights stay one tensor.
        tied = {name: first[id(x)] for name, x in tensors.items() if first.setdefault(id(x), name) != name}
        distinct = {name: tensors[name] for name in first.values()}
        plain = (
            self._adapter.merged(distinct) if self._adapter else ((n, sharding.whole(x)) for n, x in distinct.items())
        )
        copies = {name: tensor.detach().cpu() for name, tensor in plain if self._world.leads}
        if self._adapter:
            self._adapter.save(distinct, folder / "adapter" if self._world.leads else None)
        if self._world.leads:
            # Transformers refuses to save some generation configs that it loads, and only the stop tokens were used.
            self._model.generation_config = GenerationConfig(eos_token_id=self._model.generation_config.eos_token_id)
            self._model.save_pretrained(folder, state_dict=copies | {name: copies[twin] for name, twin in tied.items()})

    def _descend(
        self,
        whose: str,
        optimizer: Optimizer,
        loss_of: Callable[[Tokens, Batch, Tensor], Tensor],
        minibatch: Batch,
        weights: Tensor,
        useful: Sequence[int],
        lr: float,
    ) -> Update:
        """Only the `useful` rows go through the model. The others follow them in rank 0's first micro-batch."""
        others = sorted(set(range(len(weights))) - set(useful)) if self._world.leads else []
        loss = 0.0
        for rows, tokens in self._passes(minibatch.prompts, minibatch.responses, useful):
            taken, others = [*(rows or [0]), *others], []
            part = minibatch.take(taken)
            own = weights[taken, : part.mask.shape[1]]
            own[0] *= bool(rows)
            part_loss = loss_of(tokens, part, own)
            (part_loss * self._world.size).backward()  # FSDP averages over the ranks, and the weights want a sum.
            loss += part_loss.item()
        self._release()
        loss, grad_norm = sum(self._world.gather(loss)), optimizer.clip()
        if not math.isfinite(loss + grad_norm):
            raise DivergedError(f"{whose} loss is {loss:.3g} and the gradient norm is {grad_norm:.3g}")
        distance = optimizer.step(lr)
        if not math.isfinite(distance):
            raise DivergedError(f"{whose} update is not finite")
        return Update(loss, grad_norm, distance, empty=not weights.any(), gap=0.0)

    def _passes(
        self, prompts: Sequence[TokenIds], responses: Sequence[TokenIds], rows: Sequence[int]
    ) -> Iterator[tuple[list[int], Tokens]]:
        """This rank's micro-batches of these rows. With none, it goes through the motions on row 0."""
        chosen = [prompts[row] for row in rows], [responses[row] for row in rows]
        line = self._policy.line_tokens(max(len(prompts[row]) + len(responses[row]) for row in rows or [0]))
        for places in micro_batches(*chosen, self._config.micro_tokens, self._world, packed=line > 0):
            own = [rows[place] for place in places]
            laid = [prompts[row] for row in own or [0]], [responses[row] for row in own or [0]]
            yield own, Tokens(*laid, self._device, line if len(own) > 1 else 0)

    def _compared(self, tokens: Tokens, need: str) -> tuple[Callable[[Tensor], Tensor], Tensor] | None:
        """What the policy takes to give its full KL, if that is needed."""
        if not self._reference or need not in self._needs:
            return None
        return self._reference.distribution, self._reference.features(tokens)

    def _release(self) -> None:
        for module in (self._policy, self._reference, self._critic):
            sharding.release(module)
