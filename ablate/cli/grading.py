"""`ablate grade`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean

from ablate.cli.output import say, say_json, say_table
from ablate.config import TrainConfig
from ablate.config.rewards import READS_THE_ANSWER, Reward
from ablate.errors import InputError, Origin
from ablate.rewards.grader import Grader, mean_details, tolerance
from ablate.rewards.marks import FORMATTED, Attempt
from ablate.spec.reward_specs import read_rewards
from ablate.spec.yaml_nodes import Node, load_argument
from ablate.tables import read_table
from ablate.tables.table import Table
from ablate.tasks import columns
from ablate.tasks.fields import as_text, prompt_of

FAULTS_SHOWN = 5


def print_grades(file: Path, specs: Sequence[str], response: str | None, answer: str | None, *, as_json: bool) -> bool:
    """Returns whether a run could live with as many faults as there were."""
    rewards = read_rewards(Node([item for spec in specs for item in _spec(spec).items()], Origin("--reward")), Path())
    table = read_table(file, [*columns.HEADINGS, response or "", answer or ""])
    if not len(table):
        raise InputError("there are no rows in it.", Origin(str(file)))
    with closing(Grader(rewards)) as grader:
        grades = [each for (each,) in grader.grade([[each] for each in _attempts(table, rewards, response, answer)])]
    details = mean_details(grades)
    faults = [
        {"row": row, "place": str(table.place(row)), "kind": each.fault, "message": each.message}
        for row, each in enumerate(grades)
        if each.fault
    ]
    found = {
        "scores": [each.score for each in grades],
        "mean": fmean(each.score for each in grades),
        "formatted": details.pop(FORMATTED, None),
        "errors": sum(each.fault == "error" for each in grades),
        "timeouts": sum(each.fault == "timeout" for each in grades),
        "rewards": {name.removeprefix("rewards/"): value for name, value in details.items()},
        "faults": faults,
    }
    if as_json:
        say_json(found)
    else:
        figures = {"rows": len(grades), **{key: found[key] for key in ("mean", "formatted", "errors", "timeouts")}}
        say_table(
            ["", ""],
            [
                (name, f"{x:.10g}" if type(x) is int else f"{x:.4f}")
                for name, x in (figures | details).items()
                if x is not None
            ],
        )
        for fault in faults[:FAULTS_SHOWN]:
            say(f"{fault['place']}: {fault['kind']} in {fault['message']}")
    return len(faults) <= tolerance(TrainConfig().max_reward_errors, len(grades), 1)


def _spec(text: str) -> Node:
    return load_argument("--reward", f"[{text}]" if ": " in text and not text.startswith("[") else text)


def _attempts(table: Table, rewards: list[Reward], response: str | None, answer: str | None) -> list[Attempt]:
    if not (column := columns.column_for(table, "response", response)):
        raise InputError(
            f"no response column among {table.names!r:.400}. Name it with --response.", Origin(table.place(0).source)
        )
    graded = any(isinstance(reward, READS_THE_ANSWER) for reward in rewards)
    reader = columns.Reader(table, None, answer, graded=graded, asked=False)
    attempts = []
    for index, value in enumerate(table.values(column)):
        try:
            text = "" if value is None else prompt_of(value)[0] if isinstance(value, list) else as_text(value)
            if text is None:
                raise InputError(f"must hold text, but holds {value!r:.60}.")
        except InputError as error:
            raise InputError(f"column {'.'.join(column)!r} {error}", table.place(index)) from None
        attempts.append(Attempt(reader.problem(index), text))
    return attempts
