"""A program for test_ranks.py: one update for each case, in one process and then on two FSDP2 ranks."""

import os
import socket
import sys
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils import parameters_to_vector

import ablate
from ablate import lab, processes
from ablate.config import LoraConfig, RunConfig, TrainConfig
from ablate.recipe.recipe import measured, needs
from ablate.recipe.tally import Tally
from ablate.train.distributed import Rendezvous, World, join
from ablate.train.learning import sharding
from ablate.train.learning.learner import TorchLearner
from ablate.train.models import load_model
from ablate.train.types import Batch

LENGTHS = [2, 30, 1, 7, 4, 13, 3]
CASES = {
    "sequence_level": ([], {}),
    "token_level": (["token_level_loss"], {}),
    "filtered": (["token_level_loss", "overlong_filter"], {}),
    "uneven_passes": (["token_level_loss"], {"micro_tokens": 1}),
    "constant_length": (["constant_length_loss"], {}),
    "sequence_sum": (["sequence_sum_loss"], {}),
    "prompt_level": (["prompt_level_loss"], {}),
    "selected": (["high_entropy_tokens", "entropy_bonus", "sequence_ratio", {"kl_cov": {"share": 0.2}}], {}),
    "idle_rank": ([], {}),
    "reference": ([{"kl_loss": {"estimator": "k1", "coef": 1}}], {}),
    "full_kl": ([{"kl_loss": {"estimator": "full", "coef": 1}}], {}),
    "recomputed": ([], {"activation_checkpointing": True}),
    "offloaded": ([], {"offload": True}),
    "neox": ([], {}),
    "lora": ([{"kl_loss": {"estimator": "k1", "coef": 1}}], {}),
    "lora_full_kl": (
        [{"kl_loss": {"estimator": "full", "coef": 1}}],
        {"offload": True, "activation_checkpointing": True},
    ),
    "bf16": ([], {"precision": "bf16"}),
    "chunked": (["entropy_bonus"], {}),
    "chunked_bf16": ([], {"precision": "bf16"}),
}


def update(case, world, device, folder):
    tricks, settings = CASES[case]
    lengths = torch.tensor(LENGTHS[1:2] if case == "idle_rank" else LENGTHS)
    generator = torch.Generator().manual_seed(0)
    prompts, responses = (
        tuple(tuple(torch.randint(60, (n,), generator=generator).tolist()) for n in sizes)
        for sizes in (lengths % 5 + 1, lengths)
    )
    mask = torch.arange(lengths.max()) < lengths[:, None]
    advantages = torch.randn(len(lengths), 1, generator=generator) * mask
    recipe, tally, gradients = ablate.compose(tricks), Tally(), []
    model = load_model(lab.WEIGHTS / ("neox-small-base" if case == "neox" else "qwen3-small-base"))
    plain = {key: settings[key] for key in settings.keys() & {"precision"}}
    config = TrainConfig(device=device, ranks=world.size, **(settings if world.size > 1 else plain))
    torch.manual_seed(0)
    learner = TorchLearner(model, config, 0.7, needs(recipe), world, LoraConfig(rank=3 if "lora" in case else None))
    if "chunked" in case and world.size > 1:
        learner._policy._rows = 8
    learner._optimizer._adam.register_step_pre_hook(
        lambda *_: gradients.append(
            parameters_to_vector(
                sharding.unsharded(each.grad) for each in model.parameters() if each.requires_grad
            ).cpu()
        )
    )
    old = learner.score(prompts, responses)
    noisy = old.logp + 0.2 * torch.randn(mask.shape, generator=generator)  # So that some tokens are clipped.
    batch = Batch(prompts, responses, mask, lengths % 2, lengths > 12, advantages, noisy, old.entropy, old.ref_logp, 30)
    done = learner.update(batch, measured(recipe, tally), 1e-3)
    metrics = Tally.merged(world.gather(tally)).means() | {"loss": done.loss, "grad": done.grad_norm, "move": done.norm}
    after = learner.score(prompts, responses).logp
    learner.save(folder / f"{case}-{world.size}")
    if world.is_main:
        torch.save({"gradient": gradients[0], "metrics": metrics, "after": after}, folder / f"{case}-{world.size}.pt")


def work(device, folder, gpus, place):
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[place.rank if place else 0]
    settings = {"model": {"path": "x"}, "data": {"train": {"task": "puzzle"}}, "train": {"ranks": 2, "device": device}}
    world = join(RunConfig.model_validate(settings), place) if place else World()
    for case in CASES:
        update(case, world, device, folder)
    world.gather(None)


if __name__ == "__main__":
    torch.set_num_threads(1)
    listener = socket.create_server(("127.0.0.1", 0))
    ranks = [Rendezvous(rank, *listener.getsockname(), None if rank else listener.fileno()) for rank in (0, 1)]
    device, folder, *gpus = sys.argv[1:]
    pids = [processes.fork(partial(work, device, Path(folder), gpus, place)) for place in (None, *ranks)]
    sys.exit(any(os.wait()[1] for _ in pids))
