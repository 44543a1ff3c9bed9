"""The commands that look after stored runs, and their flags."""

from typing import Annotated

import typer

from ablate.cli.options import DEFAULT_OUT, Json, Out, Sweep


def status(sweep: Sweep = None, out: Out = DEFAULT_OUT, as_json: Json = False) -> None:
    """Show the progress of each sweep."""
    from ablate.cli.plans import stored_sweeps
    from ablate.cli.status import print_status, stored_trials
    from ablate.records.manifest import sweep_names

    trials = stored_trials(sweep, out)
    is_searching = bool(sweep and trials and sweep not in sweep_names(out))
    print_status(trials + ([] if is_searching else stored_sweeps(sweep, out)), out, as_json=as_json)


def ui(
    out: Out = DEFAULT_OUT,
    port: Annotated[
        int, typer.Option(min=1, max=65535, metavar="N", help="The port to listen on, at 127.0.0.1.")
    ] = 5000,
) -> None:
    """Serve the MLflow UI for the stored runs."""
    from ablate.cli.ui import serve

    serve(out, port)


COMMANDS = (status, ui)
