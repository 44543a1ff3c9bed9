"""What the starting model makes of a run's data, for `ablate data inspect`."""

import socket
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ablate.config import RunConfig
from ablate.rewards.marks import Attempt
from ablate.seeds import derive_seed
from ablate.tasks.dataset import Dataset
from ablate.tasks.problems import Problems
from ablate.terminal import tell
from ablate.train import distributed
from ablate.train.models import load_model
from ablate.train.rollouts.prompts import fit, overlong
from ablate.train.rollouts.responder import Stopwatch
from ablate.train.rollouts.tokenizer import Tokenizer
from ablate.train.run import responding
from ablate.train.types import Sampling

LENGTHS_MEASURED = 2000
PROMPTS_SHOWN = 2
PROBLEMS_AT_ONCE = 256


@dataclass(frozen=True)
class Part:
    name: str
    problems: int
    overlong: int
    median_tokens: int
    """Of a fixed random choice, before any cut."""
    longest_tokens: int
    """Among those and the prompts with the most text."""
    prompts: list[str]


@dataclass(frozen=True)
class Tried:
    problems: Problems
    scores: list[list[float]]
    """By the training rewards."""
    accuracies: list[list[float]]
    """By evaluation's."""
    lengths: list[int]
    truncated: list[bool]
    faults: list[str]


def describe(dataset: Dataset, tokenizer: Tokenizer) -> list[Part]:
    named = {"train": dataset.train, "validation": dataset.validation}
    parts = []
    for name, problems in (named | {f"eval/{name}": each for name, each in dataset.eval.items()}).items():
        if problems:
            largest = problems.take(problems.facts["bytes"].argsort()[-64:])
            usual, long = (
                [len(tokenizer.whole_prompt(x)) for x in each] for each in (problems.sample(LENGTHS_MEASURED), largest)
            )
            over = overlong(problems, tokenizer)
            is_cut = tokenizer.data.overlong not in ("refuse", "filter")
            shown = [
                tokenizer.shown(tokenizer.prompt(x))
                for x in (problems if is_cut else problems.take(~over)).sample(PROMPTS_SHOWN)
            ]
            parts.append(Part(name, len(problems), int(over.sum()), int(np.median(usual)), max(usual + long), shown))
    return parts


def try_out(config: RunConfig, folder: Path, dataset: Dataset, tokenizer: Tokenizer, count: int | None) -> Tried:
    """Samples a group for each of `count` training problems, as the first step would. `config` has one rank."""
    torch.set_num_threads(config.train.threads)
    fitted, rollout = fit(dataset, tokenizer), config.rollout
    tried = Tried(fitted.dataset.train.sample(count), [], [], [], [], [])
    sampling = Sampling(rollout.max_tokens, rollout.temperature, rollout.top_k, rollout.top_p)
    with ExitStack() as stack:
        world, device = distributed.World(), config.train.device
        if rollout.engine == "vllm":
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            world, device = (
                distributed.join(
                    config, distributed.Rendezvous(0, "127.0.0.1", listener.getsockname()[1], listener.detach())
                ),
                "cpu",
            )
        model = load_model(folder, device, trust_remote_code=config.model.trust_remote_code)
        responder = stack.enter_context(responding(config, folder, model, tokenizer, fitted.longest, world))
        judge = responder.grader.for_evaluation(config.eval.rewards)
        for start in range(0, len(tried.problems), PROBLEMS_AT_ONCE):
            problems = list(tried.problems.take(np.arange(len(tried.problems))[start : start + PROBLEMS_AT_ONCE]))
            tell(f"Sampling for problems {start + 1} to {start + len(problems)} of {len(tried.problems)}.")
            groups = responder.respond(
                problems, rollout.group_size, sampling, derive_seed("inspect", start), Stopwatch(), 0
            )
            judged = judge.grade(
                [[Attempt(each.problem, each.text, each.completion.ids) for each in group] for group in groups]
            )
            tried.scores.extend([each.grade.score for each in group] for group in groups)
            tried.accuracies.extend([each.score for each in group] for group in judged)
            for group, grades in zip(groups, judged, strict=True):
                tried.lengths.extend(len(each.completion.ids) for each in group)
                tried.truncated.extend(each.completion.truncated for each in group)
                faults = (each.grade.message or grade.message for each, grade in zip(group, grades, strict=True))
                tried.faults.extend(filter(None, faults))
    return tried
