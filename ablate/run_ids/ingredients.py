"""A run's id: a hash of everything that decides its result, and of nothing else."""

import ast
import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import decode_source
from pathlib import Path
from typing import Any

import ablate
from ablate.config import RunConfig, TrainConfig
from ablate.config.rewards import FunctionReward, ModelReward, Reward, TaskReward
from ablate.config.sources import Source
from ablate.errors import InputError
from ablate.recipe.plugins import Plugin, imports
from ablate.recipe.registry import Catalogue
from ablate.recipe.trick import Trick
from ablate.spec import model_source
from ablate.tasks.dataset import Dataset

NUMERICS_VERSION = 2
"""Raise this with any change outside the trick and grader files that changes a run's numbers."""

HELPER_MODULES = ("ablate.tricks.", "ablate.recipe.moments.")
GRADER_FILES = {
    "puzzle": ("tasks/puzzle",),
    "arithmetic": ("tasks/arithmetic",),
    "math": ("tasks/answers", "rewards/maths"),
    **dict.fromkeys(("exact", "pattern", "format"), ("tasks/answers", "rewards/text")),
}
# Contents stand in for the paths, and the tricks and rewards are added with their code.
LEFT_OUT: dict[str, Any] = {
    "model": {"path", "revision"},
    "data": {"train", "validation", "eval"},
    "eval": {"problems", "rewards"},
    "rollout": {"gpu_memory"},
    "train": {"checkpoint_every", "keep_checkpoints", "keep_optimizer", "checkpoint_dir", "max_reward_errors"},
    "tricks": True,
    "plugins": True,
    "rewards": True,
    "log": True,
}


def ingredients(config: RunConfig, model_fingerprint: str, dataset: Dataset) -> dict[str, Any]:
    """What decides a result, apart from the seed."""
    sections = config.model_dump(mode="json", exclude=LEFT_OUT, exclude_defaults=True)
    if not config.lora.rank:
        sections.pop("lora", None)
    if config.copies().trained == 1:
        sections.get("train", {}).pop("critic_lr", None)
    data = config.data
    evaluated = [*(data.eval or [data.train]), *filter(None, [data.validation])]
    homes = Catalogue(config.plugins).homes if config.plugins else {}
    return {
        "numerics": NUMERICS_VERSION,
        "config": {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()},
        "model": model_fingerprint,
        "data": dataset.digests | {f"{split} columns": digest for split, digest in dataset.columns.items()},
        "tricks": {
            trick.name: [trick.model_dump(mode="json"), trick_code(type(trick), homes.get(trick.name))]
            for trick in config.recipe()
        },
        "rewards": [reward_identity(reward, [data.train]) for reward in config.rewards],
        "judges": [reward_identity(reward, evaluated) for reward in config.eval.rewards],
    }


def reward_identity(reward: Reward, sources: list[Source]) -> list[Any]:
    """Its settings, and its code or weights."""
    settings = reward.model_dump(mode="json", exclude={"path", "revision", "code"}, exclude_defaults=True)
    if isinstance(reward, ModelReward):
        return [reward.kind, settings, reward.revision or model_source.in_folder(Path(reward.path)).fingerprint]
    if isinstance(reward, FunctionReward):
        assert reward.code
        sources_of = (reward.code.sources or {}).values() or _installed_sources(reward.code.module)
        return [reward.kind, settings, list(map(code_digest, sources_of))]
    kinds = sorted({each.task or "math" for each in sources}) if isinstance(reward, TaskReward) else [reward.kind]
    files = [name for kind in kinds for name in GRADER_FILES[kind]]
    return ["+".join(kinds), settings, [code_digest(_read(f"{ablate.__path__[0]}/{name}.py")) for name in files]]


def _installed_sources(module: str) -> list[str]:
    """The module and all that lies beside or below it in its package, found without importing anything."""
    top, *parts = module.split(".")
    if not (spec := importlib.util.find_spec(top)):
        raise InputError(f"the reward's module {module} is not installed.")
    files = [Path(spec.origin or "")]
    for root in spec.submodule_search_locations or ():
        place = Path(root, *parts)
        files += sorted(place.rglob("*.py") if place.is_dir() else place.parent.glob("*.py"))
    return [_read(str(file)) for file in files if file.suffix == ".py"]


def run_id(decided_by: dict[str, Any], seed: int) -> str:
    return _hash([decided_by, seed])


def shorter_runs(config: RunConfig, decided_by: dict[str, Any], seed: int) -> Iterator[tuple[int, str]]:
    """The steps and ids of the runs that this one would repeat on its way: the same, with fewer steps."""
    if config.train.schedule == "constant":
        others = {key: value for key, value in decided_by["config"].items() if key != "train.steps"}
        for steps in range(1, config.train.steps):
            own = {} if steps == TrainConfig().steps else {"train.steps": steps}
            yield steps, run_id(decided_by | {"config": others | own}, seed)


@cache
def code_digest(source: str) -> str:
    """Blind to comments, docstrings, layout and the version of Python."""
    return _hash(_outline(ast.parse(source)))


def trick_code(kind: type[Trick], home: Plugin | None) -> list[str]:
    """The trick's file, and the files that it imports: from its own package or folder, or for its arithmetic."""
    followed = list(HELPER_MODULES)
    if home and home.sources:
        sources = [(source, "") for source in home.sources.values()]
    else:
        sources = _source_of(kind.__module__)
        followed += [f"{kind.__module__.partition('.')[0]}."] if home else []
    for source, package in sources:
        for name in _imports(source, package):
            if f"{name}.".startswith(tuple(followed)):
                sources += [each for each in _source_of(name) if each not in sources]
    return [code_digest(source) for source, _ in sources]


@cache
def _imports(source: str, package: str) -> list[str]:
    return imports(ast.parse(source), package)


def _source_of(module: str) -> list[tuple[str, str]]:
    """The text and package of a module, if it is one. It need not have been imported, but its top package has."""
    top, *parts = module.split(".")
    places = ["/".join([root, *parts]) for root in getattr(sys.modules[top], "__path__", ())]
    files = [getattr(sys.modules.get(module), "__file__", None) or ""]
    for file in (*files, *(place + ending for place in places for ending in ("/__init__.py", ".py"))):
        if file.endswith(".py") and os.path.isfile(file):
            return [(_read(file), module if file.endswith("/__init__.py") else module.rpartition(".")[0])]
    return []


@cache
def _read(path: str) -> str:
    """Read once, so that the hash stays that of the code that was imported."""
    return decode_source(Path(path).read_bytes())


def _outline(node: object) -> object:
    if isinstance(node, list):
        return [_outline(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    # Newer Pythons add fields that are empty in older code.
    fields = {name: _outline(value) for name, value in ast.iter_fields(node) if value is not None and value != []}
    return [type(node).__name__, fields]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
