"""Sample and grade responses to problems."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ablate.rewards.grader import Grade, Grader, tolerance, too_many_faults
from ablate.rewards.marks import Attempt
from ablate.seeds import derive_seed
from ablate.tasks.problem import Problem
from ablate.train.distributed import World
from ablate.train.protocols import Sampler
from ablate.train.rollouts.tokenizer import Tokenizer
from ablate.train.types import Completion, DivergedError, Request, Sampling, TokenIds


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[f"time/{name}"] += time.perf_counter() - start


@dataclass(frozen=True)
class Response:
    problem: Problem
    prompt: TokenIds
    completion: Completion
    text: str
    grade: Grade

    def to_record(self) -> dict[str, Any]:
        return {
            "question": self.problem.question,
            "answer": self.problem.answer,
            "response": self.text,
            "score": self.grade.score,
            **({"system": self.problem.system} if self.problem.system else {}),
            **({"details": self.grade.details} if self.grade.details else {}),
            "fault": self.grade.fault and f"{self.grade.fault}: {self.grade.message}",
            "length": len(self.completion.ids),
            "truncated": self.completion.truncated,
        }


Group = tuple[Response, ...]


@dataclass(frozen=True)
class Responder:
    sampler: Sampler
    tokenizer: Tokenizer
    grader: Grader
    world: World
    max_errors: float

    def respond(
        self, problems: Sequence[Problem], samples: int, sampling: Sampling, seed: int, stopwatch: Stopwatch, step: int
    ) -> list[Group]:
        """Return a group of `samples` responses per problem. Each response has its own random stream under `seed`.

        `step` is the number of training steps completed so far.
        """
        max_faults = tolerance(self.max_errors, len(problems) * samples, samples)
        tensor_parallel = self.world.tensor_parallel
        rank_indices = range(self.world.rank // tensor_parallel, len(problems), self.world.size // tensor_parallel)
        rank_groups: dict[int, Group] | DivergedError
        try:
            with stopwatch.phase("sample"):
                requests = [self._request(problems[index], samples, seed, index) for index in rank_indices]
                sampled = self.sampler.sample(requests, sampling)
            with stopwatch.phase("grade"):
                graded = self._graded([problems[index] for index in rank_indices], requests, sampled, step, max_faults)
                # The ranks of a tensor-parallel group have the same responses, so only the first grades them.
                rank_groups = {} if self.world.rank % tensor_parallel else dict(zip(rank_indices, graded, strict=True))
        except DivergedError as error:
            rank_groups = error  # Send the error to every rank, or the others would wait for this one.
        groups: dict[int, Group] = {}
        with stopwatch.phase("sample"):
            for gathered in self.world.gather(rank_groups)[::tensor_parallel]:
                if isinstance(gathered, DivergedError):
                    raise gathered
                groups |= gathered
        ordered = [groups[index] for index in range(len(problems))]
        if (
            len(faults := [response.grade.message for group in ordered for response in group if response.grade.fault])
            > max_faults
        ):
            raise too_many_faults(faults, len(problems) * samples)
        return ordered

    def _request(self, problem: Problem, samples: int, seed: int, index: int) -> Request:
        return Request(
            self.tokenizer.prompt(problem), tuple(derive_seed(seed, index, sample) for sample in range(samples))
        )

    def _graded(
        self,
        problems: list[Problem],
        requests: list[Request],
        sampled: list[list[Completion]],
        step: int,
        max_faults: float,
    ) -> Iterator[Group]:
        attempts = [
            [Attempt(problem, self.tokenizer.text(each), each.ids, step, prefill) for each in completions]
            for problem, prefill, completions in zip(
                problems, map(self.tokenizer.prefill, problems), sampled, strict=True
            )
        ]
        for request, *columns in zip(requests, attempts, sampled, self.grader.grade(attempts, max_faults), strict=True):
            yield tuple(
                Response(attempt.problem, request.prompt, completion, attempt.response, grade)
                for attempt, completion, grade in zip(*columns, strict=True)
            )
