"""`ablate data inspect`."""

import json
import math
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from ablate import machine
from ablate.cli.output import say, say_json, say_table
from ablate.config import RunConfig
from ablate.errors import InputError, Origin
from ablate.launch.execute import check_writable
from ablate.launch.local import check_machine
from ablate.planning.setups import Setup, SetupBuilder
from ablate.records import files
from ablate.records.manifest import cell_label
from ablate.spec import model_source
from ablate.spec.spec import Spec
from ablate.tasks.problem import Problem

if TYPE_CHECKING:
    from ablate.train.inspect_data import Tried

BAR = 40
MOST_BINS = 17


def print_inspection(spec: Spec, problems: str, save: Path | None, *, as_json: bool) -> None:
    """Of the baseline arm, in the first cell."""
    if problems != "all" and not problems.isdecimal():
        raise InputError(f"should be a count or `all`, but is {problems!r}.", Origin("--problems"))
    count = None if problems == "all" else int(problems)
    if save:
        check_writable(save.parent, Origin("--save"))
        if os.path.exists(save) or save.suffix != ".jsonl" or count == 0:
            raise InputError("give a new file that ends in .jsonl, and --problems above 0.", Origin("--save"))
    setup = SetupBuilder(spec, bool(machine.gpus())).setup(spec.baseline, *spec.cells[0])
    if save and setup.config.data.train.task:
        raise InputError(
            "a generated task has its own check, which a file would lose. Vary its `size`.", Origin("--save")
        )
    with redirect_stdout(sys.stderr):
        found = _inspect(setup, count, save)
    if as_json:
        say_json(found)
    else:
        _print(found, len(spec.cells))


def _inspect(setup: Setup, count: int | None, save: Path | None) -> dict[str, Any]:
    import transformers

    from ablate.rewards.grader import RewardError
    from ablate.train import inspect_data, preflight
    from ablate.train.rollouts.tokenizer import Tokenizer

    transformers.logging.disable_progress_bar()
    config = _for_one_process(setup.config)
    check_machine(config)
    folder = Path(model_source.fetch(setup.model, weights=count != 0).folder)
    preflight.preflight(config, folder, setup.dataset)
    tokenizer = Tokenizer(folder, config)
    parts = inspect_data.describe(setup.dataset, tokenizer)
    found = {
        "model": config.model.path,
        "cell": setup.cell,
        "notes": list(setup.dataset.notes),
        "prompt_limit": tokenizer.prompt_limit if math.isfinite(tokenizer.prompt_limit) else None,
        "overlong": setup.config.data.overlong,
        "sets": [vars(part) for part in parts],
        "sampled": None,
    }
    if count == 0:
        return found
    try:
        tried = inspect_data.try_out(config, folder, setup.dataset, tokenizer, count)
    except RewardError as error:
        raise InputError(str(error)) from None
    if save:
        rows = (_row(problem, fmean(scores)) for problem, scores in zip(tried.problems, tried.accuracies, strict=True))
        save.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(save, "".join(json.dumps(row, default=str) + "\n" for row in rows).encode())
    return found | {"sampled": _summary(tried)}


def _for_one_process(config: RunConfig) -> RunConfig:
    """Overlong prompts are counted and left out, where a run would refuse them."""
    content = config.model_dump()
    content["train"] |= {"ranks": 1, "offload": False, "threads": machine.cores()}
    content["rollout"]["tensor_parallel"] = 1
    content["data"]["overlong"] = "filter" if config.data.overlong == "refuse" else config.data.overlong
    return RunConfig.model_validate(content)


def _row(problem: Problem, rate: float) -> dict[str, Any]:
    return problem.row | {"pass_rate": rate, "fail_rate": 1 - rate}


def _summary(tried: "Tried") -> dict[str, Any]:
    rates, size = np.mean(tried.accuracies, 1), len(tried.scores[0])
    if np.isin(tried.accuracies, (0, 1)).all() and size < MOST_BINS:
        histogram = {f"{right}/{size}": int((np.rint(rates * size) == right).sum()) for right in range(size + 1)}
    else:
        counts, edges = np.histogram(rates, 10)
        histogram = {f"from {edge:.4g}": int(count) for edge, count in zip(edges, counts, strict=False)}
    return {
        "problems": len(rates),
        "group_size": size,
        "pass_rate": float(rates.mean()),
        "histogram": histogram,
        "no_signal": fmean(len(set(scores)) == 1 for scores in tried.scores),
        "length": fmean(tried.lengths),
        "truncated": fmean(tried.truncated),
        "faults": len(tried.faults),
        "first_fault": next(iter(tried.faults), None),
    }


def _print(found: dict[str, Any], cells: int) -> None:
    others = f", the first of {cells} cells ({cell_label(found['cell'])}). Choose with across.KEY=VALUE" * (cells > 1)
    say(f"{found['model']}{others}.")
    for note in found["notes"]:
        say(note)
    for part in found["sets"]:
        for prompt in part["prompts"][: 2 if part["name"] == "train" else 1]:
            say(f"\nA prompt of {part['name']}, as the model sees it:\n  " + prompt.replace("\n", "\n  "))
    say()
    columns = ("name", "problems", "median_tokens", "longest_tokens", "overlong")
    headings = ["Set", "Problems", "Median tokens", "Longest", f"Over {found['prompt_limit'] or 'the limit'}"]
    say_table(headings, ([str(part[column]) for column in columns] for part in found["sets"]))
    if found["overlong"] == "refuse" and any(part["overlong"] for part in found["sets"]):
        say("A run would refuse the overlong prompts. Set data.overlong to filter or cut them.")
    if not (sampled := found["sampled"]):
        return
    say(f"\nPass rates of {sampled['problems']} training problems, from {sampled['group_size']} responses each:")
    tallest, width = max(sampled["histogram"].values()), max(map(len, sampled["histogram"]))
    for label, count in sampled["histogram"].items():
        say(f"  {label:>{width}} {count:6} {'#' * math.ceil(BAR * count / tallest)}".rstrip())
    say(f"The mean is {sampled['pass_rate']:.3f}.")
    say(f"{sampled['no_signal']:.0%} of the groups have equal rewards, and give no signal.")
    say(f"Responses have {sampled['length']:.0f} tokens on average, and {sampled['truncated']:.0%} are cut off.")
    if sampled["faults"]:
        say(f"{sampled['faults']} responses could not be scored. The first: {sampled['first_fault']}")
