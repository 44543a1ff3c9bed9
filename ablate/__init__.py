"""Find out which RL tricks really help. The names in `__all__` are public, and the other submodules are private."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ablate import slots
    from ablate.api import load, run
    from ablate.comparing import compare
    from ablate.errors import InputError
    from ablate.recipe.recipe import Recipe
    from ablate.recipe.registry import compose
    from ablate.result import Result

__all__ = ["InputError", "Recipe", "Result", "compare", "compose", "load", "run", "slots"]
__version__ = "0.1.0"

# Imported on first use, so that `ablate --help` and the training path pay only for what they need.
_HOMES = {
    "InputError": "errors",
    "Recipe": "recipe.recipe",
    "Result": "result",
    "compare": "comparing",
    "compose": "recipe.registry",
    "load": "api",
    "run": "api",
}


def __getattr__(name: str) -> object:
    if name == "slots":
        return import_module("ablate.slots")
    if name not in _HOMES:
        raise AttributeError(f"module 'ablate' has no attribute {name!r}")
    return getattr(import_module(f"ablate.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
