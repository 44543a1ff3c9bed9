"""Checks the result as a sweep is checked, and places each fault at the verl key that led to it."""

from pathlib import Path
from typing import Any

from ablate.errors import InputError, Origin
from ablate.recipe.registry import catalogue
from ablate.spec.merge import finish, stack
from ablate.spec.profile import load_profile
from ablate.spec.settings import Layer
from ablate.spec.yaml_nodes import Node
from ablate.verl_import.conversion import Conversion

# These name files, which may be on another machine.
STAND_INS = {"data.train": {"task": "puzzle"}, "data.eval": None, "rewards": ["math"]}


def check_sweep(verl: Conversion) -> None:
    wanted = [(name, STAND_INS.get(name, each.value), each, name) for name, each in verl.settings.items()]
    wanted += [("tricks", [{name: each.value}], each, "a trick") for name, each in verl.tricks.items()]
    layers = []
    for name, value, setting, label in wanted:
        origin = verl.origin(*setting.sources)
        try:
            layers.append(Layer({name: _node(value, origin)}, {}, Path()))
        except InputError as error:
            verl.fail(InputError(f"as {label}: {error.message}", origin))
    if not verl.refusals:  # Otherwise the settings hold stand-ins, and how they combine means nothing.
        everywhere = Origin("the imported sweep")
        draft = stack(load_profile("own", Path(__file__).parent, everywhere), layers, everywhere)
        try:
            finish(draft, draft, False, catalogue())
        except InputError as error:
            verl.fail(error)


def _node(value: Any, origin: Origin) -> Node:
    if isinstance(value, dict):
        return Node({key: _node(each, origin) for key, each in value.items()}, origin)
    if isinstance(value, list):
        return Node([_node(each, origin) for each in value], origin)
    return Node(value, origin, str(value))
