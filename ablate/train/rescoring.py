"""Score a finished run again without training it."""

from contextlib import closing
from pathlib import Path
from typing import Any

from ablate.config import RunConfig
from ablate.records.run_folder import RunFolder
from ablate.rewards.grader import Grader, tolerance
from ablate.rewards.marks import Attempt
from ablate.tasks.dataset import Dataset
from ablate.train.distributed import World
from ablate.train.evaluation import Evaluator, combine, summarise
from ablate.train.models import load_model
from ablate.train.rollouts.responder import Group, Response
from ablate.train.run import engines
from ablate.train.types import Completion


def rescore(
    config: RunConfig,
    seed: int,
    model_folder: Path,
    dataset: Dataset,
    source: RunFolder,
    folder: RunFolder,
    world: World,
    *,
    regrade: bool,
) -> None:
    """Evaluate the starting model and the last weights of `source`, or else grade its last responses again."""
    last = config.train.steps
    if regrade:
        if by_set := _regraded(config, source, dataset, folder):
            folder.record_step(last, combine({name: summarise(groups) for name, groups in by_set.items()}))
        return
    with engines(config, model_folder, dataset, world) as (_, responder, fitted):
        evaluator = Evaluator(responder, fitted.dataset, config, seed, folder)
        folder.record_step(0, fitted.metrics() | evaluator.evaluate(0, last=False))
        if source.outcome().status != "diverged":
            trained = load_model(source.final_weights, trust_remote_code=config.model.trust_remote_code)
            responder.sampler.load(trained.named_parameters())
            folder.record_step(last, evaluator.evaluate(last, last=True))


def _regraded(config: RunConfig, source: RunFolder, dataset: Dataset, folder: RunFolder) -> dict[str, list[Group]]:
    problems = {
        (name, problem.system, problem.question): problem
        for own, each in dataset.eval.items()
        for problem in each
        for name in (own, None)  # A set may have been renamed, and two may hold one question with unlike answers.
    }
    stored: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for row in source.rows("responses"):
        if row["split"] == "eval":
            stored.setdefault((row["set"], row.get("system", ""), row["question"]), []).append(row)
    attempts = []
    for (name, system, question), rows in stored.items():
        if not (problem := problems.get((name, system, question)) or problems.get((None, system, question))):
            raise RuntimeError(f"data.eval lacks the question {question!r:.80}, which the run answered.")
        # Only the count of the ids was stored.
        attempts.append([Attempt(problem, row["response"], (0,) * row["length"], row["step"]) for row in rows])
    tolerated = tolerance(config.train.max_reward_errors, sum(map(len, attempts)), config.eval.samples)
    with closing(Grader().for_evaluation(config.eval.rewards)) as grader:
        grades = grader.grade(attempts, tolerated)
    groups: dict[str, list[Group]] = {}
    for rows, own, graded in zip(stored.values(), attempts, grades, strict=True):
        group = tuple(
            Response(attempt.problem, (), Completion(attempt.ids, (), row["truncated"]), attempt.response, grade)
            for row, attempt, grade in zip(rows, own, graded, strict=True)
        )
        label = {key: rows[0][key] for key in ("step", "split", "set")}
        folder.append("responses", (label | each.to_record() for each in group))
        groups.setdefault(label["set"], []).append(group)
    return groups
