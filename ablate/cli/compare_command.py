"""The flags of `ablate compare`."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from ablate.cli.options import DEFAULT_OUT, Json, Margin, Out
from ablate.cli.outcome import run_and_print
from ablate.errors import InputError


def compare(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE] [ARM=GLOB...]",
            help="Each arm's logs, as in grpo='logs/grpo-*'. After a W&B export, the globs match its runs' names. "
            "A file alone is a table (CSV, JSON, JSONL or Parquet) with one row per score.",
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="ARM", help="The arm that the others are compared with. For logs, the first by default."),
    ] = None,
    mlflow: Annotated[
        str | None, typer.Option(metavar="EXPERIMENT", help="Read this MLflow experiment instead of a file.")
    ] = None,
    arm: Annotated[
        str, typer.Option(metavar="COLUMN", help="The column, or MLflow parameter, that holds the arm.")
    ] = "arm",
    seed: Annotated[
        str, typer.Option(metavar="COLUMN", help="The column, or MLflow parameter, that holds the seed.")
    ] = "seed",
    score: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="The metric or column to compare. Leave it out to list a log's likely ones."),
    ] = None,
    until: Annotated[int | None, typer.Option(metavar="STEP", help="Read logs only up to this step.")] = None,
    step: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column that holds the training step. Detected by default.")
    ] = None,
    cell: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Compare the arms separately for each value of this column. Repeatable."),
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="Decimal separator, '.' or ','. Detected by default.")
    ] = None,
    margin: Margin = None,
    spread: Annotated[
        float | None, typer.Option(metavar="S", help="The standard deviation over seeds, for arms with one run.")
    ] = None,
    goal: Annotated[
        str, typer.Option(metavar="max|min", help="Whether higher (max) or lower (min) scores are better.")
    ] = "max",
    paired: Annotated[bool, typer.Option("--paired", help="Use paired tests, matching runs by seed.")] = False,
    score_last: Annotated[
        int, typer.Option(metavar="N", help="Score each run by the mean of its last N evaluations.")
    ] = 3,
    name: Annotated[str | None, typer.Option(help="The name of the report's folder.")] = None,
    question: Annotated[str, typer.Option(help="The report's title.")] = "",
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
) -> None:
    """Compute verdicts and a report for runs from any trainer."""
    file, arms = _file_and_arms(sources or [])
    from ablate.cli import comparison
    from ablate.comparing import Request, answer

    request = Request(
        file,
        arms,
        mlflow=mlflow,
        score=score,
        baseline=baseline,
        arm=arm,
        seed=seed,
        step=step,
        cell=cell,
        decimal=decimal,
        until=until,
        margin=margin,
        spread=spread,
        goal=goal,
        paired=paired,
        score_last=score_last,
        name=name,
        question=question,
        out=out,
    )
    if file and not arms and comparison.holds_claims(file):
        comparison.check_claims_again(file, request, as_json=as_json)
    else:
        run_and_print(lambda: [answer(request, shlex.join(["ablate", *sys.argv[1:]]))], out, as_json=as_json)


def _file_and_arms(sources: list[str]) -> tuple[Path | None, dict[str, list[str]]]:
    has_file = bool(sources) and ("=" not in sources[0] or os.path.exists(sources[0]))
    arms: dict[str, list[str]] = {}
    for source in sources[has_file:]:
        arm, equals, pattern = source.partition("=")
        if not equals:
            raise InputError(
                f"{source} belongs to no arm. Name each arm and quote its glob: grpo='logs/grpo-*' dapo='logs/dapo-*'."
            )
        arms.setdefault(arm, []).append(pattern)
    return Path(sources[0]) if has_file else None, arms
