"""Combines a run's rewards into one grade for each response, and counts their faults."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean

from ablate.config.rewards import DEFAULT_REWARDS, Reward
from ablate.rewards.marks import FORMATTED, Fault, Mark
from ablate.rewards.process import Groups, RewardProcess
from ablate.terminal import tell

FAULTS_LOGGED = 100


class RewardError(RuntimeError):
    """So many responses could not be scored that a result would mean nothing."""


@dataclass(frozen=True)
class Grade:
    parts: tuple[float, ...]
    """Each reward's score times its weight."""
    details: dict[str, float] = field(default_factory=dict)
    """By the name of their metric."""
    fault: Fault | None = None
    message: str = ""

    @property
    def score(self) -> float:
        return sum(self.parts)


class Grader:
    """Close it to end the rewards' processes."""

    def __init__(self, rewards: Sequence[Reward] = DEFAULT_REWARDS, threads: int = 1) -> None:
        self._rewards = rewards
        self._threads = threads
        self._processes: dict[str, RewardProcess] = {}
        self._prefers_accuracy = False
        self._logged = 0

    def for_evaluation(self, rewards: Sequence[Reward]) -> "Grader":
        """It shares this one's processes. As in verl, a function's `acc` counts in place of its `score`."""
        other = Grader(rewards, self._threads)
        other._processes, other._prefers_accuracy = self._processes, True
        return other

    def grade(self, groups: Groups, tolerated: float = math.inf) -> list[list[Grade]]:
        """Raises a `RewardError` as soon as one reward has more than `tolerated` faults."""
        columns = [iter(self._marks(reward, groups, tolerated)) for reward in self._rewards]
        return [self._combine([list(islice(column, len(group))) for column in columns]) for group in groups]

    def close(self) -> None:
        for process in self._processes.values():
            process.close()

    def _marks(self, reward: Reward, groups: Groups, tolerated: float) -> list[Mark]:
        key = reward.model_dump_json(exclude={"name", "weight"})
        marks, faults = [], []
        for mark in self._processes.setdefault(key, RewardProcess(reward, self._threads)).marks(groups):
            marks.append(mark)
            if mark.fault:
                faults.append(f"{reward.label}: {mark.message}")
                self._logged += 1
                if self._logged <= FAULTS_LOGGED and faults[-1] not in faults[-2:-1]:
                    tell(f"reward {mark.fault} in {faults[-1]}")
                if len(faults) > tolerated:
                    raise too_many(faults, len(marks))
        return marks

    def _combine(self, columns: list[list[Mark]]) -> list[Grade]:
        """For one group. A fault gets 0, or the group's lowest score if that is less, so that it never pays."""
        weighted = []
        for reward, marks in zip(self._rewards, columns, strict=True):
            scores = [mark.extras.get("acc", mark.score) if self._prefers_accuracy else mark.score for mark in marks]
            own = [reward.weight * (score or 0.0) for score in scores]
            weighted.append([min(0.0, *own) if mark.fault else part for mark, part in zip(marks, own, strict=True)])
        return list(map(self._grade, zip(*weighted, strict=True), zip(*columns, strict=True)))

    def _grade(self, parts: tuple[float, ...], marks: tuple[Mark, ...]) -> Grade:
        details = {}
        for reward, mark in zip(self._rewards, marks, strict=True):
            prefix = f"rewards/{reward.label}"
            if mark.score is not None and len(marks) > 1:
                details[prefix] = mark.score
            details |= {key if key == FORMATTED else f"{prefix}/{key}": value for key, value in mark.extras.items()}
        for reward, mark in zip(self._rewards, marks, strict=True):
            if mark.fault:
                return Grade(parts, details, mark.fault, f"{reward.label}: {mark.message}")
        if all(mark.score is None for mark in marks):
            return Grade(parts, details, "error", "every reward returned None")
        return Grade(parts, details)


def tolerance(share: float, responses: int, group_size: int) -> float:
    """How many faults a batch may have. One bad problem alone never ends a run, and a batch of nothing else does."""
    return responses if share == 1 else min(max(share * responses, group_size), responses - 1)


def too_many(faults: list[str], responses: int) -> RewardError:
    return RewardError(
        f"{len(faults)} of {responses} responses could not be scored, which is more than train.max_reward_errors "
        f"allows. The first: {faults[0]}"
    )


def mean_details(grades: Iterable[Grade]) -> dict[str, float]:
    """Each over the responses that have it."""
    values = defaultdict(list)
    for grade in grades:
        for name, value in grade.details.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}
