"""A program for test_vllm.py, because an engine cannot be taken out of a process again."""

import socket
import sys

import pytest
import torch

from ablate import lab
from ablate.config import RunConfig
from ablate.train.distributed import Rendezvous, join
from ablate.train.learning.learner import TorchLearner
from ablate.train.models import load_model
from ablate.train.sampling.vllm_sampler import VllmSampler
from ablate.train.types import Request, Sampling, StaleWeightsError

FOLDER = lab.WEIGHTS / "qwen3-small-base"
PROMPT = tuple(position * 7 % 60 for position in range(400))  # Long enough to fill blocks of the prefix cache.
config = RunConfig.model_validate(
    {
        "model": {"path": "x"},
        "data": {"train": {"task": "puzzle"}},
        "rollout": {"engine": "vllm", "gpu_memory": 0.2},
        "train": {"device": sys.argv[1], "precision": "fp32"},
    }
)
listener = socket.create_server(("127.0.0.1", 0))
world = join(config, Rendezvous(0, *listener.getsockname(), listener.detach()))
model = load_model(FOLDER)
learner = TorchLearner(model, config.train, 2.0)
sampler = VllmSampler(FOLDER, model, [65, 3], config, world, 512)
sampler.load(learner.weights())


def sample():
    return sampler.sample([Request(PROMPT, tuple(range(64)))], Sampling(12, 2.0))[0]


def gap():
    completions = sample()
    logp = learner.score([PROMPT] * 64, [each.ids for each in completions]).logp
    return max((logp[row, : len(c.ids)] - torch.tensor(c.logp)).abs().max() for row, c in enumerate(completions))


@torch.no_grad()
def scale_weights(factor):
    for weight in model.parameters():
        weight *= factor


first = sample()
assert [each.ids for each in sample()] == [each.ids for each in first]
assert len({each.ids for each in first}) > 50
assert {each.ids[-1] for each in first if not each.truncated} == {65, 3}
assert all(len(each.ids) == 12 for each in first if each.truncated)
assert gap() < 1e-3
scale_weights(1.1)
assert gap() > 0.1
sampler.release_memory()
sampler.load(learner.weights())
assert gap() < 1e-3

# An update far smaller than bf16's noise, which the engine reads and then drops.
scale_weights(1 + 1e-6)
real = sampler._engine.collective_rpc
sampler._engine.collective_rpc = lambda method, **rest: (
    list(rest["kwargs"]["weights_iterator"]) if method == "reload_weights" else real(method, **rest)
)
with pytest.raises(StaleWeightsError, match="did not reach vLLM"):
    sampler.load(learner.weights())
assert gap() < 1e-3
