"""Reads a sweep's claims, and checks that the sweep can answer them."""

from collections.abc import Collection, Mapping

from ablate.errors import unknown
from ablate.records.claims import Claim, Expectation
from ablate.records.manifest import Criterion, show
from ablate.spec.designs import Arm
from ablate.spec.profile import ALL
from ablate.spec.yaml_nodes import Node


def read_claims(
    node: Node, arms: Mapping[str, Arm], baseline: str, axes: Mapping[str, Node], criterion: Criterion
) -> list[Claim]:
    """Each expectation comes back with its other arm and its margin."""
    levels = {key: [show(item.value) for item in values.items()] for key, values in axes.items()}
    claims = []
    for item in node.items():
        expect = item.mapping(Claim.model_fields).get("expect")
        filled = [_expectation(each, arms, baseline, levels, criterion) for each in (expect.items() if expect else ())]
        claims.append(item.build(Claim).model_copy(update={"expect": filled}))
    return claims


def _expectation(
    node: Node, arms: Mapping[str, Arm], baseline: str, levels: Mapping[str, Collection[str]], criterion: Criterion
) -> Expectation:
    found, entries = node.build(Expectation), node.mapping()
    for key, name in (("arm", found.arm), ("against", found.against)):
        if name is not None and name not in arms:
            raise entries[key].error(unknown("arm", name, arms))
    if (against := found.against or arms[found.arm].against or baseline) == found.arm:
        raise entries["arm"].error(f"{against} would be compared with itself. Name another arm, or set `against`.")
    for part, place in (("where", found.where), ("minus", found.minus)):
        for key, value in place.items():
            if key not in levels:
                raise entries[part].error(f"under `across`, {unknown('key', key, levels)}")
            if show(value) not in levels[key] and levels[key] != [ALL]:  # Another profile may have it.
                raise entries[part].error(f"under `across`, {unknown(key, show(value), levels[key])}")
    if any(key not in found.where or show(found.where[key]) == show(value) for key, value in found.minus.items()):
        raise entries["minus"].error("`where` must give another value for each of these keys.")
    if found.clipped_words and entries.keys() & {"metric", "measure"}:
        raise entries["clipped_words"].error("this takes the place of `metric` and `measure`.")
    in_the_sweeps_units = not found.clipped_words and found.metric in (None, criterion.metric)
    margin = found.margin or (criterion.margin if in_the_sweeps_units else None)
    if found.direction == "same" and not margin:
        raise entries["direction"].error("`same` needs a `margin`.")
    return found.model_copy(update={"against": against, "margin": margin})
