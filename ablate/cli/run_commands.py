"""The commands that look after stored runs, and their flags."""

from typing import Annotated

import typer

from ablate.cli.options import DEFAULT_OUT, Json, Out, RunId, Sweep
from ablate.errors import InputError


def status(sweep: Sweep = None, out: Out = DEFAULT_OUT, as_json: Json = False) -> None:
    """Show each run's id, state, step, reward and entropy."""
    from ablate.cli.plans import stored_sweeps
    from ablate.cli.status import print_status, stored_trials
    from ablate.records.manifest import sweep_names

    trials = stored_trials(sweep, out)
    is_searching = bool(sweep and trials and sweep not in sweep_names(out))
    print_status(trials + ([] if is_searching else stored_sweeps(sweep, out)), out, as_json=as_json)


def logs(
    run_id: RunId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=0, metavar="N", help="Start with the last N lines.")
    ] = None,
    rank: Annotated[int, typer.Option(min=0, metavar="N", help="For a run on Ray, the rank whose log to print.")] = 0,
    out: Out = DEFAULT_OUT,
) -> None:
    """Print a run's log."""
    from ablate.cli.logs import print_log

    print_log(out, run_id, rank, tail, follow=follow)


def clean(
    sweep: Sweep = None,
    keep_weights: Annotated[bool, typer.Option("--keep-weights", help="Keep the final weights.")] = False,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Also delete the files from which unfinished runs would resume.")
    ] = False,
    outputs: Annotated[
        bool, typer.Option("--outputs", help="Also delete the files that your own trainer wrote in a command sweep.")
    ] = False,
    unused: Annotated[bool, typer.Option("--unused", help="Clean only the runs that no stored sweep uses.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be deleted.")] = False,
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
) -> None:
    """Free disk space by deleting weights and checkpoints.

    It shows what it would delete, and asks first. Results, logs and reports are kept, and runs stay cached.
    """
    from ablate.cli.clean import run_clean
    from ablate.cli.plans import stored_sweeps
    from ablate.records.cleanup import Selection

    if sweep and unused:
        raise InputError("name a sweep or pass --unused, but not both.")
    name = stored_sweeps(sweep, out)[0].name if sweep else None
    selection = Selection(name, unused=unused, weights=not keep_weights, unfinished=unfinished, outputs=outputs)
    run_clean(out, selection, yes=yes, dry_run=dry_run, as_json=as_json)


def ui(
    sweep: Annotated[
        str | None, typer.Argument(help="The sweep to open. By default, the one that was run last.")
    ] = None,
    out: Out = DEFAULT_OUT,
    port: Annotated[
        int, typer.Option(min=1, max=65535, metavar="N", help="The port to listen on, at 127.0.0.1.")
    ] = 5000,
) -> None:
    """Serve the MLflow UI, which opens on a sweep's table of runs."""
    from ablate.cli.ui import serve

    serve(out, sweep, port)


COMMANDS = (status, logs, clean, ui)
