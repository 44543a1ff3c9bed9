"""`ablate init` and `ablate schema`."""

import glob
import json
import math
import os
import re
import shlex
from pathlib import Path

import yaml

from ablate.errors import InputError, Origin
from ablate.records.manifest import folder_name
from ablate.spec.paths import data_paths, missing_path
from ablate.spec.schema import sweep_schema
from ablate.spec.yaml_nodes import Node
from ablate.terminal import printable, tell

SCHEMA_FILE = "ablate.schema.json"
HUB_DATA = re.compile(r"[\w-]+/[\w.-]+(?<!\.)")
FILE_SUFFIX = re.compile(r"\.[A-Za-z]+$")

# Each commented setting is one line, and is valid alone and with all the others.
STARTER = """\
# yaml-language-server: $schema={schema}
# To use a commented setting, remove its "# ". Any setting also works on the command line, as in train.steps=20.
question: Does token-level loss help?

{setting}
# The first arm is the baseline. `ablate tricks` lists the tricks and the recipes.
arms:
  sequence_level: {{}}
  token_level: {{tricks: [token_level_loss]}}
  # clip_higher: {{tricks: [clip_higher: {{high: 0.28}}]}}
  # lite_ppo: {{recipe: lite_ppo}}

# The baseline again on other seeds, which shows the noise floor.
# controls: [noise]
# Compare the arms under each of these.
# across: {across}

# Runs of each arm. With fewer than 5, few verdicts are conclusive.
seeds: 5
# A smaller difference in accuracy does not matter. Choose it before you see results.
margin: 0.05
"""
LAB = """\
# Tiny models that ship with ablate, on a generated puzzle. For your own, see `ablate init --help`.
profile: lab

# Settings for every arm.
base:
  tricks: [group_mean, group_std]
  # difficulty: easy
  # train.steps: 100
  # Evaluate on several sets. The score is their mean.
  # data.eval: [{task: puzzle, size: 4}, {task: puzzle, size: 5}]
  # Train on a weighted sum of rewards.
  # rewards: [task, format: {regex: '[0-9]', weight: 0.1}]
  # Train adapters in place of all the weights.
  # lora: {rank: 8, alpha: 16}
"""
OWN = """\
# This profile sets nothing, so a key that is not here has its default.
profile: own

# Settings for every arm.
base:
  # A hub name or a folder.
  {model}
  # A file, a glob, a folder or {{hub: NAME}}. verl's and TRL's columns are found without being named.
  {data}
  # data.train.question: question
  # data.train.answer: answer
  # Without evaluation sets, some of the training problems are held out. With several, the score is their mean.
  # data.eval: [{{path: test.jsonl, name: test}}, {{path: harder.jsonl, name: harder}}]
  # data.system: 'Reason step by step, and put your final answer in \\boxed{{}}.'
  # Leave out the prompts that are too long.
  # data: {{max_prompt_tokens: 1024, overlong: filter}}

  tricks: [group_mean, group_std]
  # The reward is the maths grader, unless you list others. FILE.py:FUNCTION is your own.
  # rewards: [math, format: {{weight: 0.1}}, reward.py:compute_score]

  rollout.prompts: 16
  rollout.group_size: 8
  rollout.max_tokens: 512
  train.steps: 100
  train.lr: 1e-6
  # Train adapters in place of all the weights. They usually need a higher train.lr.
  # lora: {{rank: 16, alpha: 32}}
  # Sample with vLLM, and share each run among several GPUs.
  # rollout.engine: vllm
  # train.ranks: 2
"""


def print_schema() -> None:
    print(_schema_text(), end="")


def write_starter(file: Path, model: str | None, data: str | None) -> None:
    if file.suffix not in (".yaml", ".yml"):
        raise InputError(f"{file} should end in .yaml. It is the sweep to write; your data goes after --data.")
    folder_name(file.stem)
    sweep, schema = _starter(file.parent, model, data), _schema_text()
    file.parent.mkdir(parents=True, exist_ok=True)
    if not _create(file, sweep):
        raise InputError(f"{file} exists, and is left as it is. Name another file, as in `ablate init second.yaml`.")
    beside = file.with_name(SCHEMA_FILE)
    if _create(beside, schema):
        tell(f"Wrote {beside}, which gives your editor completion.")
    elif not beside.is_file() or beside.read_bytes() != schema.encode():
        tell(f"{beside} is not this version's schema, and is left as it is. `ablate schema` prints the current one.")
    unset = [key for key, given in (("model.path", model), ("data.train", data)) if given is None]
    first = f"Set {unset[0]} in it, and then:" if len(unset) == 1 else "Next:"
    name = shlex.quote(str(file))
    steps = {
        "data inspect": "the prompts, and how often the starting model solves them",
        "plan": "what would run, and what it would cost",
        "run": "the runs, the verdict and the report",
    }
    lines = [f"  {f'ablate {command} {name}':{len(name) + 21}} # {shows}" for command, shows in steps.items()]
    print(printable("\n".join([f"Wrote {file}. {first}", *lines])))


def _starter(folder: Path, model: str | None, data: str | None) -> str:
    if model is None and data is None:
        return STARTER.format(schema=SCHEMA_FILE, setting=LAB, across="{kind: [base, aligned]}")
    if "" in (model, data):
        raise InputError("this is empty.", Origin("--model" if model == "" else "--data"))
    # What was not given stays unset, so that nothing runs on a model or on data that the user did not choose.
    setting = OWN.format(
        model=f"model.path: {_model(model, folder)}" if model else "# model.path: Qwen/Qwen2.5-0.5B-Instruct",
        data=f"data.train: {_source(data, folder)}" if data else "# data.train: train.jsonl",
    )
    return STARTER.format(schema=SCHEMA_FILE, setting=setting, across="{train.lr: [1e-6, 3e-6]}")


def _model(name: str, folder: Path) -> str:
    if os.path.isdir(path := os.path.expanduser(name)):
        return _quoted(_seen_from(folder, name))
    if os.path.exists(path) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(missing_path("model folder", Path(name)), Origin("--model"))
    return _quoted(name)


def _source(name: str, folder: Path) -> str:
    if HUB_DATA.fullmatch(name) and not FILE_SUFFIX.search(name) and not os.path.exists(name.partition("/")[0]):
        tell(f"There is no file {name}, so it is taken for a data set on the hub.")
        return f"{{hub: {_quoted(name)}}}"
    data_paths(Node(name, Origin("--data"), name), Path())  # Refuses a name that matches no file.
    return _quoted(_seen_from(folder, name))


def _seen_from(folder: Path, name: str) -> str:
    """A path or a glob that is relative to the working folder, as a file in `folder` must write it."""
    if Path(os.path.expanduser(name)).is_absolute():
        return name
    # Links are resolved, because `..` leads out of a link's target.
    back = os.path.relpath(Path.cwd(), folder.resolve())
    return str(Path(back if os.path.exists(name) else glob.escape(back), name))


def _quoted(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=math.inf).strip()


def _schema_text() -> str:
    return json.dumps(sweep_schema(), indent=1) + "\n"


def _create(path: Path, text: str) -> bool:
    """Whether the name was free."""
    try:
        with path.open("x", encoding="utf-8", newline="\n") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True
