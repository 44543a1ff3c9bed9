"""The commands and their flags. Each imports what it needs, so that `--help` is instant."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ablate
from ablate.cli import INTERRUPTED, RUN_FAILED
from ablate.errors import InputError, Origin, unknown
from ablate.terminal import tell

if TYPE_CHECKING:
    from ablate.analysis.findings import Findings

app = typer.Typer(
    help="Find out which RL tricks really help your language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
lab_app = typer.Typer(help="The tiny models that ship with ablate.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(lab_app, name="lab")
data_app = typer.Typer(help="Look at a sweep's data.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(data_app, name="data")

Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder of the runs and reports.")]
Json = Annotated[bool, typer.Option("--json", help="Put only JSON on standard output.")]
Profile = Annotated[str | None, typer.Option(metavar="P", help="lab, small, paper, own, or a profile file.")]
Seeds = Annotated[
    str | None, typer.Option(metavar="N", help="A count, or a list such as [7,9], in place of the sweep's.")
]
Sweep = Annotated[str | None, typer.Argument(help="A sweep's name or file. By default, every sweep in --out.")]
Jobs = Annotated[int | None, typer.Option(metavar="N", help="Run at most N at once.")]
RunId = Annotated[str, typer.Argument(help="A run's id, or the start of it.")]
SPEC_HELP = "A sweep file or a shipped sweep's name, then overrides such as train.steps=50."
DEFAULT_OUT = Path("runs")


def _print_version(asked: bool) -> None:
    if asked:
        print(ablate.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command("search", help="Search for the best settings, then confirm them on fresh seeds.")
@app.command()
def run(
    context: typer.Context,
    arguments: Annotated[list[str], typer.Argument(metavar="SPEC... [KEY=VALUE...]", help=SPEC_HELP)],
    profile: Profile = None,
    seeds: Seeds = None,
    out: Out = DEFAULT_OUT,
    rerun: Annotated[bool, typer.Option("--rerun", help="Replace the cached runs.")] = False,
    jobs: Jobs = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this existing Ray cluster.")] = None,
    max_hours: Annotated[float | None, typer.Option(metavar="H", help="Start no run after H hours.")] = None,
    as_json: Json = False,
) -> None:
    """Run what is missing, then write the report."""
    from ablate.api import run_specs
    from ablate.spec.spec import load_spec

    names, overrides = _split(arguments)
    specs = [load_spec(name, overrides, profile, _seeds(seeds)) for name in names]
    for spec in specs:
        if context.info_name == "search" and not spec.space:
            raise spec.entries["search"].error("this sweep has nothing to search. Add `search`, or use `ablate run`.")
    _conclude(lambda: run_specs(specs, out, rerun=rerun, jobs=jobs, ray=ray, max_hours=max_hours), out, as_json=as_json)


@app.command()
def plan(
    arguments: Annotated[list[str], typer.Argument(metavar="SPEC [KEY=VALUE...]", help=SPEC_HELP)],
    profile: Profile = None,
    seeds: Seeds = None,
    out: Out = DEFAULT_OUT,
    gpu_gib: Annotated[float | None, typer.Option(min=1, metavar="GIB", help="One GPU's memory, if not here.")] = None,
    probe: Annotated[bool, typer.Option("--probe", help="Time two steps of each model that has no timed run.")] = False,
    as_json: Json = False,
) -> None:
    """Show the arms, cells, cached runs, traps, costs and power."""
    from ablate.cli.plans import print_plan
    from ablate.launch.probe import time_steps
    from ablate.planning.estimates import estimate
    from ablate.planning.seed_counts import reach
    from ablate.spec.spec import load_spec
    from ablate.sweep.stages import Stages

    spec, overrides = _one_sweep("plan", arguments)
    loaded = load_spec(spec, overrides, profile, _seeds(seeds))
    planned = Stages(loaded, out, True if gpu_gib else None).plan()
    costs = estimate(planned, out, gpu_gib=gpu_gib, probe=time_steps if probe else None)
    print_plan(planned, costs, reach(planned.manifest, out, loaded.spread), out, as_json=as_json)


@app.command()
def tricks(
    name: Annotated[str | None, typer.Argument(help="A trick or a recipe.")] = None,
    plugin: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Add the tricks of this file.")] = None,
    as_json: Json = False,
) -> None:
    """List the tricks and recipes, or describe one."""
    from ablate.cli.catalogue import print_catalogue
    from ablate.spec.spec import load_catalogue
    from ablate.spec.yaml_nodes import Node

    files = [Node(each, Origin("--plugin"), each) for each in plugin or ()]
    print_catalogue(load_catalogue(files, Path()), name, as_json=as_json)


@app.command()
def status(sweep: Sweep = None, out: Out = DEFAULT_OUT, as_json: Json = False) -> None:
    """Show how far each sweep has come."""
    from ablate.cli.plans import print_status, stored_sweeps, stored_trials
    from ablate.records.manifest import sweep_names

    trials = stored_trials(sweep, out)
    is_searching = bool(sweep and trials and sweep not in sweep_names(out))
    print_status(trials + ([] if is_searching else stored_sweeps(sweep, out)), out, as_json=as_json)


@app.command()
def report(sweep: Sweep = None, out: Out = DEFAULT_OUT, as_json: Json = False) -> None:
    """Write the report again from the stored runs."""
    from ablate import api
    from ablate.cli.plans import stored_sweeps
    from ablate.cli.verdicts import print_verdicts

    if not (manifests := stored_sweeps(sweep, out)):
        raise InputError(f"there is no sweep in {out}. Use `ablate run` first, or give --out.")
    print_verdicts([api.report(manifest, out) for manifest in manifests], out, as_json=as_json)


@app.command()
def compare(
    context: typer.Context,
    file: Annotated[Path | None, typer.Argument(help="CSV, JSONL or Parquet, with a row for each score.")] = None,
    baseline: Annotated[str, typer.Option(metavar="ARM", help="The arm that the others are compared with.")] = "",
    mlflow: Annotated[str | None, typer.Option(metavar="EXPERIMENT", help="Read this in place of a file.")] = None,
    arm: Annotated[str, typer.Option(metavar="COLUMN", help="For MLflow, the parameter to group by.")] = "arm",
    seed: Annotated[str, typer.Option(metavar="COLUMN")] = "seed",
    score: Annotated[str, typer.Option(metavar="COLUMN", help="For MLflow, the metric.")] = "score",
    step: Annotated[str | None, typer.Option(metavar="COLUMN", help="By default `step`, if there is one.")] = None,
    cell: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Compare within its values.")] = None,
    decimal: Annotated[str | None, typer.Option(metavar="MARK", help="Where the file does not show it.")] = None,
    margin: Annotated[float | None, typer.Option(metavar="M", help="A smaller effect does not matter.")] = None,
    goal: Annotated[str, typer.Option(metavar="max|min")] = "max",
    paired: Annotated[bool, typer.Option("--paired", help="Pair the arms by seed.")] = False,
    score_last: Annotated[int, typer.Option(metavar="N", help="A run's score is the mean of its last N.")] = 3,
    name: Annotated[str | None, typer.Option(help="Of the report's folder.")] = None,
    question: Annotated[str, typer.Option(help="The report's title.")] = "",
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
) -> None:
    """Give verdicts and a report for runs that were made with any trainer."""
    if not (source := file or mlflow) or (file and mlflow):
        raise InputError("give a file or --mlflow, and not both.")
    from ablate.analysis.external_runs import Columns
    from ablate.cli import comparison

    if file and comparison.holds_claims(file):
        comparison.check_claims_again(context, file, name, out, as_json=as_json)
        return
    if not baseline:
        raise InputError("give --baseline, the arm that the others are compared with.")
    columns = Columns(arm, seed, score, step, cell, decimal)
    rule = {"margin": margin, "goal": goal, "paired": paired, "score_last": score_last}
    _conclude(
        lambda: [comparison.compare(source, baseline, columns, name, question, out, **rule)], out, as_json=as_json
    )


@app.command("eval")
def evaluate(
    sweep: Annotated[str, typer.Argument(help="A stored sweep's name or file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE...]", help="data.eval and eval.*")
    ] = None,
    regrade: Annotated[bool, typer.Option("--regrade", help="Grade the stored responses again.")] = False,
    out: Out = DEFAULT_OUT,
    jobs: Jobs = None,
    as_json: Json = False,
) -> None:
    """Score a sweep's finished runs again, without training."""
    from ablate.api import carry_out
    from ablate.cli.plans import stored_sweeps
    from ablate.launch.execute import Executor, open_launcher
    from ablate.sweep.rescore import plan_rescoring

    planned = plan_rescoring(stored_sweeps(sweep, out)[0], out, overrides or [], regrade=regrade)
    with closing(open_launcher(None, jobs)) as launcher:
        make_runs = partial(Executor([planned], launcher, out).complete, planned)
        _conclude(lambda: [carry_out(planned.manifest.name, make_runs, out)], out, as_json=as_json)


@app.command()
def reproduce(run_id: RunId, out: Out = DEFAULT_OUT, as_json: Json = False) -> None:
    """Make one run again from its record, and compare."""
    from ablate.cli.reproduction import print_reproduction
    from ablate.records.run_folder import find_run
    from ablate.sweep import reproduce

    comparison = reproduce.reproduce(find_run(out, run_id))
    print_reproduction(comparison, as_json=as_json)
    if reproduce.has_failed(comparison):
        raise typer.Exit(RUN_FAILED)


@app.command()
def export(run_id: RunId, folder: Annotated[Path, typer.Argument(metavar="DIR")], out: Out = DEFAULT_OUT) -> None:
    """Write a run's final weights for from_pretrained."""
    from ablate.records.run_folder import find_run
    from ablate.sweep import reproduce

    reproduce.export(find_run(out, run_id), folder)
    print(folder)


@app.command()
def ui(
    out: Out = DEFAULT_OUT,
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N", help="The port on 127.0.0.1.")] = 5000,
) -> None:
    """Serve MLflow's pages for the stored runs."""
    from ablate.cli.ui import serve

    serve(out, port)


@app.command()
def grade(
    file: Annotated[Path, typer.Argument(help="Rows of `response` and `ground_truth`, in any format of data.")],
    reward: Annotated[
        list[str] | None, typer.Option(metavar="R", help="As in a sweep: math, exact, FILE.py:FUNCTION. Repeatable.")
    ] = None,
    response: Annotated[str | None, typer.Option(metavar="COLUMN")] = None,
    answer: Annotated[str | None, typer.Option(metavar="COLUMN")] = None,
    as_json: Json = False,
) -> None:
    """Try rewards on stored responses. By default, the maths grader."""
    from ablate.cli.grading import print_grades

    if not print_grades(file, reward or ["math"], response, answer, as_json=as_json):
        raise typer.Exit(RUN_FAILED)


@data_app.command()
def inspect(
    arguments: Annotated[list[str], typer.Argument(metavar="SPEC [KEY=VALUE...]", help=SPEC_HELP)],
    profile: Profile = None,
    problems: Annotated[str, typer.Option(metavar="N", help="How many to sample from: a count, 0 or all.")] = "64",
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write them as JSONL with their pass rate.")] = None,
    as_json: Json = False,
) -> None:
    """Show the prompts, their lengths, and how often the starting model solves them."""
    from ablate.cli.inspection import print_inspection
    from ablate.spec.spec import load_spec

    spec, overrides = _one_sweep("data inspect", arguments)
    print_inspection(load_spec(spec, overrides, profile), problems, save, as_json=as_json)


@app.command("import-verl", context_settings={"ignore_unknown_options": True})
def import_verl(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[CONFIG] [KEY=VALUE...]", help="verl's YAML file and overrides.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print the sweep that is equivalent to a verl config."""
    from ablate.cli.verl import print_import

    print_import(arguments or [], as_json=as_json)


@app.command()
def init(
    file: Annotated[Path, typer.Argument(help="The sweep to write.")] = Path("sweep.yaml"),
    model: Annotated[str | None, typer.Option(metavar="PATH", help="A hub name or a folder.")] = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="The training data.")] = None,
) -> None:
    """Write a commented starter sweep, and the schema for your editor."""
    from ablate.cli.starter import write_starter

    write_starter(file, model, data)


@app.command()
def schema() -> None:
    """Print the JSON Schema of a sweep file."""
    from ablate.cli.starter import print_schema

    print_schema()


@lab_app.command()
def build(
    families: Annotated[list[str] | None, typer.Argument(help="Such as qwen3-small. By default, all four.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the models go.")] = DEFAULT_OUT / "lab-models",
) -> None:
    """Train the lab's models again from scratch."""
    from ablate import lab

    for family in families or ():
        if family not in lab.FAMILIES:
            raise InputError(unknown("family", family, lab.FAMILIES))
    out.mkdir(parents=True, exist_ok=True)
    from ablate.lab.build import build_family

    for family in families or lab.FAMILIES:
        tell(f"Training {family}, base and then aligned.")
        build_family(family, out)
    print(out)


def _conclude(work: "Callable[[], list[Findings]]", out: Path, *, as_json: bool) -> None:
    from ablate.cli.verdicts import print_verdicts

    try:
        sweeps = work()
    except KeyboardInterrupt:
        tell("Interrupted. The same command carries on.")
        raise typer.Exit(INTERRUPTED) from None
    print_verdicts(sweeps, out, as_json=as_json)
    if any(each.outcome.status == "failed" for sweep in sweeps for each in sweep.runs):
        raise typer.Exit(RUN_FAILED)


def _seeds(text: str | None) -> Any:
    from ablate.spec.yaml_nodes import load_argument

    return None if text is None else load_argument("--seeds", text).plain()


def _one_sweep(command: str, arguments: list[str]) -> tuple[str, list[str]]:
    (spec, *others), overrides = _split(arguments)
    if others:
        raise InputError(f"{command} takes one sweep, and {others[0]!r} is not an override of the form key=value.")
    return spec, overrides


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Sweeps, and overrides. A sweep's path may hold an = too."""
    overrides = [each for each in arguments if "=" in each and not os.path.isfile(each)]
    if len(overrides) == len(arguments):
        raise InputError("name a sweep, as in `ablate run clip_higher`.")
    return [each for each in arguments if each not in overrides], overrides
