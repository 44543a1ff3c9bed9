"""What `ablate tricks` prints, and docs/catalogue.md. It all comes from the tricks themselves."""

import inspect
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from ablate.cli.output import say, say_json, say_table
from ablate.errors import InputError, unknown
from ablate.recipe.registry import Catalogue
from ablate.recipe.slot_table import conflict
from ablate.recipe.slots import SLOTS, slots_of
from ablate.recipe.trick import Trick
from ablate.records.manifest import show

LIMITS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}
PAGE_HEAD = """# The catalogue

`make docs` writes this page from the text that `ablate tricks NAME` prints. [Tricks](tricks.md) says how they combine.
r is a response's reward, A the advantage, and ratio = exp(logp - old_logp).
"""


def print_catalogue(known: Catalogue, name: str | None, *, as_json: bool) -> None:
    if name is not None and name not in (*known.tricks, *known.recipes):
        raise InputError(unknown("trick", name, {*known.tricks, *known.recipes}))
    tricks = [_describe(known, each) for each in _in_order(known) if name in (None, each)]
    lists = {each: known.named_recipe(each) for each in known.recipes if name in (None, each)}
    if as_json:
        say_json(
            {"tricks": tricks, "recipes": {each: [t.to_spec() for t in members] for each, members in lists.items()}}
        )
        return
    if name is None:
        say_table(("trick", "slot", "what it does"), ((t["name"], ", ".join(t["slots"]), t["summary"]) for t in tricks))
    elif tricks:
        say("\n".join([name, "", tricks[0]["description"], "", *_facts(tricks[0])]))
    if lists:
        if tricks:
            say()
        say_table(("recipe", "tricks"), ((each, _listed(members)) for each, members in lists.items()))


def page() -> str:
    known = Catalogue()
    lines = [PAGE_HEAD, "## Recipes", "", "| Recipe | Tricks |", "|---|---|"]
    lines += [f"| `{name}` | {_listed(known.named_recipe(name))} |" for name in known.recipes]
    lines += ["", "## Tricks"]
    for name in _in_order(known):
        trick = _describe(known, name)
        lines += ["", f"### `{name}`", "", trick["description"], "", *(f"- {fact}" for fact in _facts(trick))]
    return "\n".join(lines) + "\n"


def _in_order(known: Catalogue) -> list[str]:
    return sorted(known.tricks, key=lambda name: (SLOTS.index(slots_of(known.tricks[name])[0]), name))


def _listed(tricks: list[Trick]) -> str:
    """With the parameters that the recipe sets."""
    own = {trick.name: trick.model_dump(exclude_defaults=True).items() for trick in tricks}
    parameters = {name: ", ".join(f"{key}={value}" for key, value in items) for name, items in own.items()}
    return ", ".join(f"{name}({text})" if text else name for name, text in parameters.items()) or "none"


def _describe(known: Catalogue, name: str) -> dict[str, Any]:
    kind = known.tricks[name]
    description = inspect.cleandoc(kind.__doc__ or "")
    usual = {each: _with_defaults(known.tricks[each]) for each in sorted(known.tricks)}
    trick = usual.pop(name)
    return {
        "name": name,
        "slots": [slot.name for slot in slots_of(kind)],
        "summary": description.partition("\n")[0],
        "description": description,
        "parameters": {
            key: None if info.is_required() else info.get_default(call_default_factory=True)
            for key, info in kind.model_fields.items()
        },
        "allowed": {key: _allowed(info) for key, info in kind.model_fields.items()},
        "conflicts": [each for each, other in usual.items() if conflict(trick, other)],
        "alone": trick.clash(()),
        "metric": trick.metric,
        "measures": slots_of(kind)[0].measures,
    }


def _with_defaults(kind: type[Trick]) -> Trick:
    """A parameter that has no default is None."""
    required: dict[str, Any] = {key: None for key, info in kind.model_fields.items() if info.is_required()}
    return kind.model_construct(**required)


def _allowed(info: FieldInfo) -> str:
    choices = get_args(info.annotation) if get_origin(info.annotation) is Literal else ()
    limits = [
        f"{sign} {getattr(limit, key)}"
        for limit in info.metadata
        for key, sign in LIMITS.items()
        if hasattr(limit, key)
    ]
    return ", ".join([*(["required"] if info.is_required() else []), *map(show, choices), *limits])


def _facts(trick: dict[str, Any]) -> list[str]:
    parameters = [
        f"{key} = {show(value)}" + (f" ({trick['allowed'][key]})" if trick["allowed"][key] else "")
        for key, value in trick["parameters"].items()
    ]
    return [
        f"Slot: {', '.join(trick['slots'])}",
        f"Parameters: {'; '.join(parameters) or 'none'}",
        f"Conflicts: {', '.join(trick['conflicts']) or 'none'}",
        *([f"Refused alone: {trick['alone']}"] if trick["alone"] else []),
        f"Metric: {trick['metric']}, the share of {trick['measures']}",
    ]


if __name__ == "__main__":
    print(page(), end="")
