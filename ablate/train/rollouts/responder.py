"""From problems to graded responses."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ablate.rewards.grader import Grade, Grader, tolerance, too_many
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
        self, problems: Sequence[Problem], samples: int, sampling: Sampling, seed: int, watch: Stopwatch, step: int
    ) -> list[Group]:
        """A group of `samples` responses for each problem, each from its own random stream under `seed`.

        `step` is how many the policy has made.
        """
        tolerated = tolerance(self.max_errors, len(problems) * samples, samples)
        parallel = self.world.tensor_parallel
        share = range(self.world.rank // parallel, len(problems), self.world.size // parallel)
        own: dict[int, Group] | DivergedError
        try:
            with watch.phase("sample"):
                requests = [self._request(problems[index], samples, seed, index) for index in share]
                sampled = self.sampler.sample(requests, sampling)
            with watch.phase("grade"):
                graded = self._graded([problems[index] for index in share], requests, sampled, step, tolerated)
                own = dict(zip(share, graded, strict=True))
        except DivergedError as error:
            own = error  # Every rank must learn of it, or the others would wait for this one.
        groups: dict[int, Group] = {}
        with watch.phase("sample"):
            for part in self.world.gather(own)[::parallel]:
                if isinstance(part, DivergedError):
                    raise part
                groups |= part
        ordered = [groups[index] for index in range(len(problems))]
        if len(faults := [each.grade.message for group in ordered for each in group if each.grade.fault]) > tolerated:
            raise too_many(faults, len(problems) * samples)
        return ordered

    def _request(self, problem: Problem, samples: int, seed: int, index: int) -> Request:
        return Request(self.tokenizer.prompt(problem), tuple(derive_seed(seed, index, each) for each in range(samples)))

    def _graded(
        self,
        problems: list[Problem],
        requests: list[Request],
        sampled: list[list[Completion]],
        step: int,
        tolerated: float,
    ) -> Iterator[Group]:
        attempts = [
            [Attempt(problem, self.tokenizer.text(each), each.ids, step) for each in completions]
            for problem, completions in zip(problems, sampled, strict=True)
        ]
        for request, *columns in zip(requests, attempts, sampled, self.grader.grade(attempts, tolerated), strict=True):
            yield tuple(
                Response(attempt.problem, request.prompt, completion, attempt.response, grade)
                for attempt, completion, grade in zip(*columns, strict=True)
            )
