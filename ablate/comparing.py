"""Verdicts and a report for runs from other trainers. Both `ablate compare` and `ablate.compare` use this module."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING

from ablate.analysis.external import external_runs
from ablate.analysis.external.logged_runs import from_logs
from ablate.analysis.external.table_file import read_rows
from ablate.analysis.findings import Findings
from ablate.errors import InputError, Origin
from ablate.records.manifest import FILE, REPORT_HTML, Criterion, folder_name
from ablate.reports.page import write_report
from ablate.tables.numbers import check_decimal
from ablate.trainer_logs.selection import read_arms
from ablate.values import build

if TYPE_CHECKING:
    from ablate.result import Result

PathLike = str | os.PathLike[str]
Arms = Mapping[str, PathLike | Iterable[PathLike]]
TABLE_FLAGS = ("arm", "seed", "step", "cell", "decimal")


@dataclass(frozen=True)
class Request:
    """The arguments of `ablate compare`. Each field after `arms` is the flag of that name."""

    file: Path | None = None
    arms: dict[str, list[str]] = field(default_factory=dict)
    mlflow: str | None = None
    score: str | None = None
    baseline: str | None = None
    arm: str = "arm"
    seed: str = "seed"
    step: str | None = None
    cell: Sequence[str] | None = None
    decimal: str | None = None
    until: int | None = None
    margin: float | None = None
    spread: float | None = None
    goal: str = "max"
    paired: bool = False
    score_last: int = 3
    name: str | None = None
    question: str = ""
    out: Path = Path("runs")

    def flags(self) -> dict[str, object]:
        """Those that differ from their defaults."""
        return {each.name: value for each in fields(self)[2:] if (value := getattr(self, each.name)) != each.default}

    def command(self) -> str:
        words = ["ablate", "compare", *[str(self.file)] * bool(self.file)]
        words += [f"{arm}={pattern}" for arm, patterns in self.arms.items() for pattern in patterns]
        for name, value in self.flags().items():
            flag = "--" + name.replace("_", "-")
            for each in (value or [""]) if isinstance(value, list) else [value]:
                words += [flag] if each is True else [flag, str(each)]
        return shlex.join(words)


def compare(
    source: Arms | PathLike | None = None,
    arms: Arms | None = None,
    *,
    score: str | None = None,
    baseline: str | None = None,
    margin: float | None = None,
    spread: float | None = None,
    goal: str = "max",
    paired: bool = False,
    score_last: int = 3,
    until: int | None = None,
    mlflow: str | None = None,
    arm: str = "arm",
    seed: str = "seed",
    step: str | None = None,
    cell: str | Sequence[str] | None = None,
    decimal: str | None = None,
    name: str | None = None,
    question: str = "",
    out: PathLike = "runs",
) -> Result:
    """Give verdicts on runs from any trainer, write the report and return the results, as `ablate compare` does.

        compare({"grpo": "logs/grpo-*", "dapo": "logs/dapo-*"}, score="eval_reward")   # a log for each run
        compare("wandb.csv", {"grpo": "grpo-*", "dapo": "dapo-*"}, score="eval/reward")  # runs in one export
        compare("results.csv", baseline="grpo")                                        # a row for each score
        compare(mlflow="my-experiment", arm="algorithm", score="val/acc", baseline="grpo")

    An arm is a glob or a list of them. The keywords are the command's flags. Invalid input raises `InputError`.
    """
    from ablate.result import Result

    if isinstance(source, Mapping) and arms is None:
        source, arms = None, source
    if not isinstance(source, str | os.PathLike | None) or not isinstance(arms, Mapping | None):
        raise InputError("pass a file, or arms such as {'grpo': 'logs/grpo-*', 'dapo': 'logs/dapo-*'}, or both.")
    globs = {
        str(label): list(map(str, [patterns] if isinstance(patterns, str | os.PathLike) else patterns))
        for label, patterns in (arms or {}).items()
    }
    request = Request(
        None if source is None else Path(source).expanduser(),
        globs,
        mlflow=mlflow,
        score=score,
        baseline=baseline,
        arm=arm,
        seed=seed,
        step=step,
        cell=None if cell is None else [cell] if isinstance(cell, str) else list(cell),
        decimal=decimal,
        until=until,
        margin=margin,
        spread=spread,
        goal=goal,
        paired=paired,
        score_last=score_last,
        name=name,
        question=question,
        out=Path(out),
    )
    findings = answer(request, request.command())
    return Result(findings, request.out / findings.manifest.name / REPORT_HTML)


def answer(request: Request, command: str) -> Findings:
    """Compute the verdicts and write the report, which shows `command`."""
    _check(request)
    settings = {key: getattr(request, key) for key in ("margin", "goal", "paired", "score_last")}
    criterion = build(Criterion, {"metric": request.score or "score", **settings})
    stem = request.file.stem if request.file else request.mlflow or "-".join(request.arms)
    metadata = {"name": free_name(request.name, stem, request.out), "question": request.question, "command": command}
    findings = (_judge_logs if request.arms else _judge_table)(request, criterion, metadata)
    write_report(findings, request.out)
    return findings


def free_name(name: str | None, stem: str, out: Path) -> str:
    name = folder_name(name or re.sub(r"[^\w.+= -]|^\W", "_", stem)[:80] + "-compared")
    if (out / name / FILE).exists():
        raise InputError(f"{out / name} already contains the report of a sweep. Choose another name.", Origin("--name"))
    return name


def _check(request: Request) -> None:
    if bool(request.file or request.arms) == bool(request.mlflow):
        raise InputError("pass either logs, as in grpo='logs/grpo-*' dapo='logs/dapo-*', or a file, or --mlflow.")
    check_decimal(request.decimal)
    if request.spread is not None and not 0 < request.spread < 1e100:
        raise InputError(f"should be a standard deviation above 0, but is {request.spread}.", Origin("--spread"))
    if request.until is not None and request.until < 1:
        raise InputError(f"should be a step from 1 upwards, but is {request.until}.", Origin("--until"))
    if request.arms and (flag := next(filter(request.flags().__contains__, TABLE_FLAGS), None)):
        raise InputError(f"--{flag} applies to a table of scores, not to logs.")
    if not request.arms and request.until:
        raise InputError("--until applies to logs, not to a table of scores.")
    if not request.arms and not request.baseline:
        raise InputError(
            "--baseline is required. It names the arm that the others are compared with. To compare logs instead of "
            "a table of scores, name the arms: grpo='logs/grpo-*' dapo='logs/dapo-*'."
        )


def _judge_logs(request: Request, criterion: Criterion, metadata: dict[str, str]) -> Findings:
    baseline = external_runs.named_arm(request.baseline or next(iter(request.arms)), list(request.arms))
    logged = from_logs(read_arms(request.arms, request.file, request.score), criterion, request.until)
    return external_runs.judge_logs(
        logged.results, baseline, criterion, logged.notes, logged.traps, request.spread, **metadata
    )


def _judge_table(request: Request, criterion: Criterion, metadata: dict[str, str]) -> Findings:
    score = criterion.metric
    columns = external_runs.Columns(request.arm, request.seed, score, request.step, request.cell, request.decimal)
    if request.file:
        results, notes = external_runs.from_rows(read_rows(request.file, [request.arm, request.seed, score]), columns)
    else:
        from ablate.tracking.mlflow import read_experiment

        results, notes = external_runs.from_mlflow(read_experiment(request.out, request.mlflow or "", score), columns)
    return external_runs.judge(results, request.baseline or "", criterion, notes, request.spread, **metadata)
