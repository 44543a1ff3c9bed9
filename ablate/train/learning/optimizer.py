"""AdamW with gradient clipping, on whole or sharded weights."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ablate.config import TrainConfig
from ablate.train.distributed import World
from ablate.train.learning.sharding import local

BETAS = (0.9, 0.999)
EPSILON = 1e-8
SMALL = 2**14
CPU_PART = 2**18  # Values that stay in a core's cache.


class Optimizer:
    def __init__(self, module: nn.Module, config: TrainConfig, world: World) -> None:
        self._weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self._config = config
        self._world = world
        self._adam = torch.optim.AdamW(
            self._weights.values(), config.lr, BETAS, EPSILON, config.weight_decay, fused=True
        )

    @torch.no_grad()
    def clip(self) -> float:
        """Clip the gradient, and return its norm from before."""
        gradients = [local(weight.grad) for weight in self._weights.values() if weight.grad is not None]
        norm = self._norm(torch._foreach_norm(gradients))
        if self._config.max_grad_norm and (factor := self._config.max_grad_norm / (norm + 1e-6)) < 1:
            torch._foreach_mul_(gradients, factor)
        return norm

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Update the weights, and return how far they moved."""
        self._adam.param_groups[0]["lr"] = lr
        self._adam.step()
        moved = [weight for weight in self._weights.values() if weight.grad is not None]
        distance = self._norm([self._move(*part, lr) for part in self._parts(moved)])
        self._adam.zero_grad()
        return distance

    def state(self) -> dict[str, Tensor]:
        """The live tensors of the weights and of AdamW."""
        for weight in self._weights.values():
            if not self._adam.state[weight]:  # Before the first step. A checkpoint needs something to be loaded into.
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self._adam.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}
        return {
            f"{part}/{name}": tensor.detach()
            for name, weight in self._weights.items()
            for part, tensor in {"weight": weight, **self._adam.state[weight]}.items()
        }

    def _parts(self, weights: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor, float]]:
        """Flat weights with their two moments and their step. Small ones are joined, and large ones cut."""
        states = [self._adam.state[weight] for weight in weights]
        small: dict[float, list[list[Tensor]]] = {}
        for weight, state, step in zip(
            weights, states, torch.stack([each["step"] for each in states]).tolist(), strict=True
        ):
            flat = [local(each).reshape(-1) for each in (weight, state["exp_avg"], state["exp_avg_sq"])]
            if flat[0].numel() < SMALL:
                small.setdefault(step, []).append(flat)
            else:
                size = CPU_PART if flat[0].is_cpu else flat[0].numel()
                yield from ((a, b, c, step) for a, b, c in zip(*(each.split(size) for each in flat), strict=True))
        for step, flats in small.items():
            a, b, c = map(torch.cat, zip(*flats, strict=True))
            yield a, b, c, step

    def _move(self, weight: Tensor, mean: Tensor, square: Tensor, step: float, lr: float) -> Tensor:
        """The length of the last step, from AdamW's moments, which spares a second copy of the weights."""
        first, root, decay = 1 - BETAS[0] ** step, math.sqrt(1 - BETAS[1] ** step), lr * self._config.weight_decay
        move = square.sqrt().add_(EPSILON * root)
        torch.div(mean, move, out=move)
        if decay:
            move.add_(weight, alpha=self._config.weight_decay * first / root)
        length: Tensor = torch.linalg.vector_norm(move) * (lr * root / first / (1 - decay))
        return length

    def _norm(self, parts: Sequence[Tensor]) -> float:
        return math.hypot(*self._world.gather(float(torch.stack(list(parts)).norm())))
