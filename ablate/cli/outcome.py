"""Prints a command's verdicts and sets its exit status."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from ablate.cli import INTERRUPTED, RUN_FAILED
from ablate.terminal import tell

if TYPE_CHECKING:
    from ablate.analysis.findings import Findings


def run_and_print(work: "Callable[[], list[Findings]]", out: Path, *, as_json: bool) -> None:
    from ablate.cli.verdicts import print_verdicts

    try:
        sweeps = work()
    except KeyboardInterrupt:
        tell("Interrupted. Run the same command again to resume.")
        raise typer.Exit(INTERRUPTED) from None
    print_verdicts(sweeps, out, as_json=as_json)
    if any(run.outcome.status == "failed" for sweep in sweeps for run in sweep.runs):
        raise typer.Exit(RUN_FAILED)
