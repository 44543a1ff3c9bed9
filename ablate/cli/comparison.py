"""`ablate compare`: verdicts and a report for runs from other trainers."""

import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer

from ablate.analysis import external_runs
from ablate.analysis.claims import check_claims
from ablate.analysis.findings import Findings
from ablate.analysis.scoreboard import read_scoreboards
from ablate.analysis.table_file import read_rows
from ablate.cli.options import check_decimal
from ablate.cli.output import say_json
from ablate.cli.verdicts import print_claims
from ablate.errors import InputError, Origin
from ablate.records.manifest import FILE, Criterion, folder_name
from ablate.reports.claims import write_claims
from ablate.reports.page import write_report
from ablate.values import build


def compare(
    source: Path | str,
    baseline: str,
    columns: external_runs.Columns,
    name: str | None,
    question: str,
    out: Path,
    spread: float | None,
    **criterion_fields: Any,
) -> Findings:
    """`source` is a file, or the name of an MLflow experiment. `criterion_fields` are passed to `Criterion`."""
    criterion = build(Criterion, {"metric": columns.score, **criterion_fields})
    check_decimal(columns.decimal)
    if spread is not None and not 0 < spread < 1e100:
        raise InputError(f"should be a standard deviation above 0, but is {spread}.", Origin("--spread"))
    name = _free_name(name, source.stem if isinstance(source, Path) else source, out)
    if isinstance(source, Path):
        results, notes = external_runs.from_rows(read_rows(source, [columns.arm, columns.seed, columns.score]), columns)
    else:
        from ablate.tracking.mlflow import read_experiment

        results, notes = external_runs.from_mlflow(read_experiment(out, source, columns.score), columns)
    command = shlex.join(["ablate", *sys.argv[1:]])
    findings = external_runs.judge(
        results, baseline, criterion, notes, spread, name=name, question=question, command=command
    )
    write_report(findings, out)
    return findings


def holds_claims(path: Path) -> bool:
    """Whether the file is a scores.jsonl from `ablate run`, even if a tool has since reordered its keys."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(2**20)
        return all(key in start for key in (b'"sweep"', b'"evaluation_steps"', b'"run_ids"'))
    return False


def check_claims_again(context: typer.Context, path: Path, name: str | None, out: Path, *, as_json: bool) -> None:
    for flag in context.command.params:
        is_set = (context.params[str(flag.name)] or None) != (flag.default or None)
        if is_set and flag.name not in ("file", "name", "out", "as_json"):
            raise InputError(
                f"{path} already contains each sweep's design and criterion, so {flag.opts[0]} does not apply."
            )
    boards = read_scoreboards(path)
    page = write_claims(boards, out / _free_name(name, path.stem, out))
    claims = [claim for board in boards for claim in check_claims(board)]
    if as_json:
        say_json({"claims": [claim.model_dump() for claim in claims]})
    else:
        print_claims(claims, page)


def _free_name(name: str | None, stem: str, out: Path) -> str:
    name = folder_name(name or re.sub(r"[^\w.+= -]|^\W", "_", stem)[:80] + "-compared")
    if (out / name / FILE).exists():
        raise InputError(f"{out / name} already contains the report of a sweep. Choose another name.", Origin("--name"))
    return name
