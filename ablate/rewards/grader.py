"""Combines a run's rewards into one grade for each response, and counts their faults."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean

from ablate.config.rewards import DEFAULT_REWARDS, Reward
from ablate.rewards.marks import FORMATTED, REWARDED_UNMARKED, Fault, Mark, Schedule
from ablate.rewards.process import Groups, RewardProcess
from ablate.terminal import tell

MAX_FAULTS_LOGGED = 100


class RewardError(RuntimeError):
    """Too many responses could not be scored for the result to be meaningful."""


@dataclass(frozen=True)
class Grade:
    parts: tuple[float, ...]
    """Each reward's score times its weight."""
    details: dict[str, float] = field(default_factory=dict)
    """Per-reward scores and extra values, keyed by metric name."""
    fault: Fault | None = None
    message: str = ""

    @property
    def score(self) -> float:
        return sum(self.parts)


class Grader:
    """Grades responses with a list of rewards. Call `close` to stop the reward processes."""

    def __init__(
        self, rewards: Sequence[Reward] = DEFAULT_REWARDS, threads: int = 1, schedule: Schedule | None = None
    ) -> None:
        self._schedule = schedule
        self._rewards = rewards
        self._threads = threads
        self._processes: dict[str, RewardProcess] = {}
        self._prefers_accuracy = False
        self._logged = 0

    def for_evaluation(self, rewards: Sequence[Reward]) -> "Grader":
        """Return a grader that shares this grader's processes.

        As in verl, it uses a function's `acc`, if there is one, instead of its `score`.
        """
        grader = Grader(rewards, self._threads, self._schedule)
        grader._processes, grader._prefers_accuracy = self._processes, True
        return grader

    def grade(self, groups: Groups, max_faults: float = math.inf) -> list[list[Grade]]:
        """Raises a `RewardError` as soon as one reward has more than `max_faults` faults."""
        columns = [iter(self._marks(reward, groups, max_faults)) for reward in self._rewards]
        return [self._combine([list(islice(column, len(group))) for column in columns]) for group in groups]

    def close(self) -> None:
        for process in self._processes.values():
            process.close()

    def _marks(self, reward: Reward, groups: Groups, max_faults: float) -> list[Mark]:
        process = self._processes.setdefault(reward.identity, RewardProcess(reward, self._threads, self._schedule))
        marks, faults = [], []
        for mark in process.marks(groups):
            marks.append(mark)
            if mark.fault:
                faults.append(f"{reward.label}: {mark.message}")
                self._logged += 1
                if self._logged <= MAX_FAULTS_LOGGED and faults[-1] not in faults[-2:-1]:
                    tell(f"reward {mark.fault} in {faults[-1]}")
                if len(faults) > max_faults:
                    raise too_many_faults(faults, len(marks))
        return marks

    def _combine(self, columns: list[list[Mark]]) -> list[Grade]:
        """Combine the rewards' marks for one group.

        A fault scores 0, or the group's lowest score if that is lower, so causing a fault is never an advantage.
        """
        weighted = []
        for reward, marks in zip(self._rewards, columns, strict=True):
            scores = [mark.extras.get("acc", mark.score) if self._prefers_accuracy else mark.score for mark in marks]
            parts = [reward.weight * (score or 0.0) for score in scores]
            weighted.append([min(0.0, *parts) if mark.fault else part for mark, part in zip(marks, parts, strict=True)])
        return list(map(self._grade, zip(*weighted, strict=True), zip(*columns, strict=True)))

    def _grade(self, parts: tuple[float, ...], marks: tuple[Mark, ...]) -> Grade:
        details = {}
        for reward, mark in zip(self._rewards, marks, strict=True):
            prefix = f"rewards/{reward.label}"
            if mark.score is not None and len(marks) > 1:
                details[prefix] = mark.score
            for key, value in mark.extras.items():
                # If several rewards look for an answer, the first one speaks for the run.
                details.setdefault(key if key in (FORMATTED, REWARDED_UNMARKED) else f"{prefix}/{key}", value)
        for reward, mark in zip(self._rewards, marks, strict=True):
            if mark.fault:
                return Grade(parts, details, mark.fault, f"{reward.label}: {mark.message}")
        if all(mark.score is None for mark in marks):
            return Grade(parts, details, "error", "every reward returned None")
        return Grade(parts, details)


def tolerance(share: float, responses: int, group_size: int) -> float:
    """The number of faults allowed in a batch.

    Unless `share` is 1, a batch of only faults stops the run. A single bad problem in a larger batch never does.
    """
    return responses if share == 1 else min(max(share * responses, group_size), responses - 1)


def too_many_faults(faults: list[str], responses: int) -> RewardError:
    return RewardError(
        f"{len(faults)} of {responses} responses could not be scored, which is more than train.max_reward_errors "
        f"allows. First fault: {faults[0]}"
    )


def mean_details(grades: Iterable[Grade]) -> dict[str, float]:
    """Average each detail over the responses that have it."""
    values = defaultdict(list)
    for grade in grades:
        for name, value in grade.details.items():
            values[name].append(value)
    return {name: fmean(detail_values) for name, detail_values in values.items()}
