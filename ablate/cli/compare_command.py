"""The flags of `ablate compare`."""

from pathlib import Path
from typing import Annotated

import typer

from ablate.cli.options import DEFAULT_OUT, Json, Margin, Out
from ablate.cli.outcome import run_and_print
from ablate.errors import InputError


def compare(
    context: typer.Context,
    file: Annotated[
        Path | None, typer.Argument(help="A CSV, JSON, JSONL or Parquet file with one row per score.")
    ] = None,
    baseline: Annotated[str, typer.Option(metavar="ARM", help="The arm that the others are compared with.")] = "",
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
        str, typer.Option(metavar="COLUMN", help="The column, or MLflow metric, that holds the score.")
    ] = "score",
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
    if not (source := file or mlflow) or (file and mlflow):
        raise InputError("pass either a file or --mlflow, but not both.")
    from ablate.analysis.external_runs import Columns
    from ablate.cli import comparison

    if file and comparison.holds_claims(file):
        comparison.check_claims_again(context, file, name, out, as_json=as_json)
        return
    if not baseline:
        raise InputError("--baseline is required. It names the arm that the others are compared with.")
    columns = Columns(arm, seed, score, step, cell, decimal)
    criterion_fields = {"margin": margin, "goal": goal, "paired": paired, "score_last": score_last}
    run_and_print(
        lambda: [comparison.compare(source, baseline, columns, name, question, out, spread, **criterion_fields)],
        out,
        as_json=as_json,
    )
