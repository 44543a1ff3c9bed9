"""AdamW with gradient clipping, on unsharded or sharded weights."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ablate.config import TrainConfig
from ablate.train.distributed import World
from ablate.train.learning.sharding import local

BETAS = (0.9, 0.999)
EPSILON = 1e-8
SMALL_TENSOR_SIZE = 2**14
CPU_CHUNK_SIZE = 2**18  # A chunk of this many elements fits in a core's cache.


class Optimizer:
    def __init__(self, module: nn.Module, config: TrainConfig, world: World) -> None:
        self._weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self._config = config
        self._world = world
        self._adam = torch.optim.AdamW(
            self._weights.values(), config.lr, BETAS, EPSILON, config.weight_decay, fused=True
        )

    def configure(self, config: TrainConfig) -> None:
        """Also drops any gradient that a diverged update left behind."""
        self._config, self._adam.param_groups[0]["weight_decay"] = config, config.weight_decay
        self._adam.zero_grad()

    @torch.no_grad()
    def clip(self) -> float:
        """Clip the gradient, and return its norm before clipping."""
        gradients = [local(weight.grad) for weight in self._weights.values() if weight.grad is not None]
        norm = self._norm(torch._foreach_norm(gradients))
        if self._config.max_grad_norm and (factor := self._config.max_grad_norm / (norm + 1e-6)) < 1:
            torch._foreach_mul_(gradients, factor)
        return norm

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Update the weights, and return the L2 norm of the change."""
        self._adam.param_groups[0]["lr"] = lr
        self._adam.step()
        updated = [weight for weight in self._weights.values() if weight.grad is not None]
        update_norm = self._norm([self._update_norm(*chunk, lr) for chunk in self._chunks(updated)])
        self._adam.zero_grad()
        return update_norm

    def state(self) -> dict[str, Tensor]:
        """The live tensors of the weights and of AdamW."""
        for weight in self._weights.values():
            if not self._adam.state[weight]:  # Before the first step, create the tensors that a checkpoint loads into.
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self._adam.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}
        return {
            f"{part}/{name}": tensor.detach()
            for name, weight in self._weights.items()
            for part, tensor in {"weight": weight, **self._adam.state[weight]}.items()
        }

    def _chunks(self, weights: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor, float]]:
        """Yield flat chunks of weights, each with its two AdamW moments and its step count.

        Small tensors are concatenated, and large ones are split on a CPU.
        """
        states = [self._adam.state[weight] for weight in weights]
        small: dict[float, list[list[Tensor]]] = {}
        for weight, state, step in zip(
            weights, states, torch.stack([state["step"] for state in states]).tolist(), strict=True
        ):
            flat = [local(tensor).reshape(-1) for tensor in (weight, state["exp_avg"], state["exp_avg_sq"])]
            if flat[0].numel() < SMALL_TENSOR_SIZE:
                small.setdefault(step, []).append(flat)
            else:
                size = CPU_CHUNK_SIZE if flat[0].is_cpu else flat[0].numel()
                yield from (
                    (values, mean, square, step)
                    for values, mean, square in zip(*(tensor.split(size) for tensor in flat), strict=True)
                )
        for step, flats in small.items():
            values, mean, square = map(torch.cat, zip(*flats, strict=True))
            yield values, mean, square, step

    def _update_norm(self, weight: Tensor, mean: Tensor, square: Tensor, step: float, lr: float) -> Tensor:
        """The norm of the last update, computed from AdamW's moments to avoid keeping a copy of the old weights."""
        correction1, sqrt_correction2, decay = (
            1 - BETAS[0] ** step,
            math.sqrt(1 - BETAS[1] ** step),
            lr * self._config.weight_decay,
        )
        direction = square.sqrt().add_(EPSILON * sqrt_correction2)
        torch.div(mean, direction, out=direction)
        if decay:
            direction.add_(weight, alpha=self._config.weight_decay * correction1 / sqrt_correction2)
        norm: Tensor = torch.linalg.vector_norm(direction) * (lr * sqrt_correction2 / correction1 / (1 - decay))
        return norm

    def _norm(self, parts: Sequence[Tensor]) -> float:
        return math.hypot(*self._world.gather(float(torch.stack(list(parts)).norm())))
