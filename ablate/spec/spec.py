"""A sweep file, with its profile and the command line's overrides."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from ablate.errors import InputError, Origin, unknown
from ablate.recipe import plugins
from ablate.recipe.recipe import Recipe
from ablate.recipe.registry import Catalogue, catalogue
from ablate.records.claims import Claim
from ablate.records.manifest import Cell, Criterion, Pilot, Search, folder_name
from ablate.spec.claims import read_claims
from ablate.spec.designs import BASELINE, Arm, Design, Designer
from ablate.spec.merge import stack
from ablate.spec.paths import existing_file
from ablate.spec.profile import ALL, SHIPPED, Profile, find_file, load_profile
from ablate.spec.settings import TRICK, Layer
from ablate.spec.space import Space, read_space
from ablate.spec.yaml_nodes import Node, load_argument, load_file

ARM_KEYS = ("arms", "design", "search")
DESIGN_KEYS = ("base", *ARM_KEYS, "baseline", "controls", "across", "seeds", "spread", "tune")
SPEC_KEYS = ("name", "question", "profile", "plugins", *DESIGN_KEYS, *Criterion.model_fields, "claims")
DEFAULT_SEEDS = 5
MOST_RUNS = 100_000
WINNER = "winner"
# Added to a seed's number. Neither the noise control nor a search may share a seed with the sweep.
NOISE_SEEDS, TRIAL_SEEDS = 10**9, 2 * 10**9


@dataclass(frozen=True)
class Spec:
    name: str
    question: str
    profile: Profile
    base: Layer
    design: Design
    baseline: str
    cells: tuple[tuple[Cell, Layer], ...]
    seeds: tuple[int, ...]
    pilot: Pilot | None
    spread: float | None
    criterion: Criterion
    claims: list[Claim]
    space: Space | None
    overrides: Layer
    entries: dict[str, Node]
    """Each top-level key as it is written, or where it would be."""
    folder: Path
    command: str
    searches: list[Search] = field(default_factory=list)
    """Those that are over."""
    out: Path | None = None
    """The folder of stored runs, once it is known."""

    @property
    def arms(self) -> dict[str, Arm]:
        return self.design.arms

    def layer(self, settings: dict[str, Node]) -> Layer:
        return Layer(settings, self.profile.conditions, self.folder, self.base.known)

    def searched_arms(self) -> list[str]:
        if self.space is None:
            return []
        is_search = self.entries["search"].value is not None
        return [WINNER] if is_search else [name for name, arm in self.arms.items() if arm.role == "arm"]


def load_spec(
    spec: str, overrides: Sequence[str] = (), profile: str | None = None, seeds: int | Sequence[int] | None = None
) -> Spec:
    path = find_file("sweep", spec, SHIPPED, Path(), None)
    if path.suffix.lower() in (".parquet", ".jsonl", ".csv"):
        raise InputError(f"{path} is data, not a sweep. `ablate init --data {shlex.quote(spec)}` writes one for it.")
    written = load_file(path).mapping(SPEC_KEYS)
    entries = {key: Node(None, Origin(str(path), key=key)) for key in SPEC_KEYS} | written
    if profile is not None:
        chosen = load_profile(profile, Path(), Origin("--profile"))
    else:
        chosen = load_profile(_text(entries["profile"], "lab"), path.parent, entries["profile"].origin)
    known = load_catalogue(entries["plugins"].items(), path.parent)
    arguments = parse_overrides(overrides)
    axes = entries["across"].mapping() | {
        key.removeprefix("across."): arguments.pop(key) for key in list(arguments) if key.startswith("across.")
    }
    for key, offered in chosen.conditions.items():
        if key in axes and axes[key].value == ALL and ALL not in offered:
            axes[key] = Node([Node(each, axes[key].origin, each) for each in offered], axes[key].origin)

    def layer(settings: dict[str, Node]) -> Layer:
        return Layer(settings, chosen.conditions, path.parent, known)

    if seeds is not None:
        entries["seeds"] = load_argument("--seeds", str(list(seeds) if isinstance(seeds, tuple | range) else seeds))
    pilot = entries["seeds"].build(Pilot) if isinstance(entries["seeds"].value, dict) else None
    criterion = Node({key: written[key] for key in Criterion.model_fields if key in written}, Origin(str(path))).build(
        Criterion
    )
    seed_list = _seeds(entries["seeds"], pilot, criterion, given="seeds" in written or seeds is not None)
    base, over = layer(entries["base"].mapping()), Layer(arguments, chosen.conditions, Path(), known)
    cells = _cells(axes, pilot.max if pilot else len(seed_list), entries["across"].origin)
    layers = [layer(cell) for cell in cells]

    def tricks(own: tuple[Layer, ...], cell: Layer) -> list[Any]:
        return list(stack(chosen, [base, cell, *own, over], entries["arms"].origin).tricks().values())

    def clash(own: tuple[Layer, ...]) -> str | None:
        return next(filter(None, (_refusal(tricks(own, cell)) for cell in layers)), None)

    designer = Designer(layer, clash, lambda own: [trick.name for trick in tricks(own, layers[0])])
    baseline = _add_arms(designer, entries)
    _check_size(
        len(designer.design.arms) * len(cells) * (pilot.max if pilot else len(seed_list)), entries["across"].origin
    )
    searched = next((entries[key] for key in ("search", "tune") if key in written), None)
    flags = ["--profile", profile] if profile else []
    flags += [] if seeds is None else ["--seeds", str(entries["seeds"].plain())]
    return Spec(
        name=_name(entries["name"], path),
        question=_text(entries["question"], ""),
        profile=chosen,
        base=base,
        design=designer.design,
        baseline=baseline,
        cells=tuple(
            ({key: _label(key, node, chosen) for key, node in cell.items()}, own)
            for cell, own in zip(cells, layers, strict=True)
        ),
        seeds=seed_list,
        pilot=pilot,
        spread=_spread(entries["spread"]),
        criterion=criterion,
        claims=read_claims(entries["claims"], designer.design.arms, baseline, entries["across"].mapping(), criterion),
        space=read_space(searched, layer, fixed={*arguments, *axes, *_varied(designer.design)}) if searched else None,
        overrides=over,
        entries=entries,
        folder=path.parent,
        command=shlex.join(["ablate", "run", spec, *overrides, *flags]),
    )


def _add_arms(designer: Designer, entries: dict[str, Node]) -> str:
    """Returns the baseline's name."""
    given = [key for key in (*ARM_KEYS, "tune") if entries[key].value is not None]
    if len([key for key in given if key != "tune" or "search" in given]) > 1:
        raise entries[given[1]].error(f"a sweep has `{given[0]}` or `{given[1]}`, and not both.")
    arms = designer.design.arms
    if "design" in given:
        designer.generate(entries["design"])
    elif "search" in given:
        arms |= {BASELINE: Arm(), WINNER: Arm()}
    else:
        designer.add_written(entries["arms"])
    baseline = _text(entries["baseline"], next(iter(arms)))
    if baseline not in arms:
        raise entries["baseline"].error(unknown("arm", baseline, arms))
    if baseline != next(iter(arms)) and any(arm.against for arm in arms.values()):
        raise entries["baseline"].error("in a ladder each arm is compared with the one below, so this cannot be set.")
    designer.add_controls(entries["controls"], baseline)
    return baseline


def _varied(design: Design) -> set[str]:
    layers = [layer for arm in design.arms.values() for layer in arm.layers]
    return {
        key for each in layers for key in (*each.settings, *each.conditions, *(TRICK + edit for edit in each.edits))
    }


def _refusal(tricks: list[Any]) -> str | None:
    try:
        Recipe(tricks)
    except InputError as error:
        return str(error)
    return None


def load_catalogue(files: Sequence[Node], beside: Path) -> Catalogue:
    """With these plug-in files, added one by one so that a fault is placed at its line."""
    known = catalogue()
    for node in files:
        path = Path(existing_file(node, beside))
        try:
            known.add(plugins.from_file(path))
        except InputError as error:
            raise error.at(node.origin) from None
    return known


def _text(node: Node, default: str) -> str:
    return default if node.value in (None, "") else node.text().strip()


def _name(node: Node, path: Path) -> str:
    name = _text(node, path.stem)
    try:
        return folder_name(name)
    except InputError as error:
        raise error.at(node.origin) from None


def parse_overrides(overrides: Sequence[str]) -> dict[str, Node]:
    arguments: dict[str, Node] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        origin = Origin("command line", key=key)
        if not equals:
            raise InputError("an override is key=value, as in train.steps=50.", origin)
        if key in arguments:
            raise InputError("this key is given twice. Keep one.", origin)
        if key.partition(".")[0] in SPEC_KEYS and not key.startswith("across."):
            mends = {"seeds": "Use --seeds.", "profile": "Use --profile.", "across": "Use across.KEY=[VALUES]."}
            raise InputError(f"this is not a config key. {mends.get(key, 'Set it in the sweep file.')}", origin)
        arguments[key] = load_argument(key, text)
    return arguments


def _seeds(node: Node, pilot: Pilot | None, criterion: Criterion, *, given: bool) -> tuple[int, ...]:
    if pilot and pilot.max < pilot.pilot:
        raise node.error(f"max ({pilot.max}) is less than pilot ({pilot.pilot}).")
    if pilot and not criterion.margin:
        raise node.error("a pilot needs a `margin`, which says how precise the result must be.")
    value = pilot.pilot if pilot else node.plain() if given else DEFAULT_SEEDS
    if type(value) is int and 1 <= value <= MOST_RUNS:
        return tuple(range(value))
    if not isinstance(value, list) or not value or any(type(n) is not int or not 0 <= n < NOISE_SEEDS for n in value):
        raise node.error(f"should be a count from 1 to {MOST_RUNS:,} or a list of seeds, but is {value!r:.80}.")
    if len(set(value)) < len(value):
        raise node.error("a seed is repeated, and would count as a second replicate.")
    return tuple(value)


def _spread(node: Node) -> float | None:
    if node.value is None:
        return None
    if isinstance(node.value, bool) or not isinstance(node.value, int | float) or not 0 < node.value < 1e100:
        raise node.error(f"should be a std above 0, but is {node.plain()!r:.80}.")
    return node.value


def _check_size(runs: int, origin: Origin) -> None:
    if runs > MOST_RUNS:
        raise InputError(f"this sweep has {runs:,} runs, and the limit is {MOST_RUNS:,}.", origin)


def _cells(axes: dict[str, Node], runs: int, origin: Origin) -> list[dict[str, Node]]:
    for node in axes.values():
        values = [item.plain() for item in node.items()]
        if not values or any(isinstance(value, dict | list) for value in values):
            raise node.error("should list single values under a condition or a dotted key, as in `train.lr: [1e-6]`.")
        if len(set(values)) < len(values):
            raise node.error("a value is repeated.")
        runs *= len(values)
    _check_size(runs, origin)
    return [dict(zip(axes, chosen, strict=True)) for chosen in product(*(node.items() for node in axes.values()))]


def _label(key: str, node: Node, profile: Profile) -> Any:
    return node.text() if key in profile.conditions else node.value
