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
    """Read the claims, filling in each expectation's default `against` arm and margin."""
    levels = {key: [show(item.value) for item in values.items()] for key, values in axes.items()}
    claims = []
    for item in node.items():
        expect = item.mapping(Claim.model_fields).get("expect")
        expectations = [
            _expectation(entry, arms, baseline, levels, criterion) for entry in (expect.items() if expect else ())
        ]
        claims.append(item.build(Claim).model_copy(update={"expect": expectations}))
    return claims


def _expectation(
    node: Node, arms: Mapping[str, Arm], baseline: str, levels: Mapping[str, Collection[str]], criterion: Criterion
) -> Expectation:
    expectation, entries = node.build(Expectation), node.mapping()
    for key, name in (("arm", expectation.arm), ("against", expectation.against)):
        if name is not None and name not in arms:
            raise entries[key].error(unknown("arm", name, arms))
    if (against := expectation.against or arms[expectation.arm].against or baseline) == expectation.arm:
        raise entries["arm"].error(f"{against} would be compared with itself. Name another arm, or set `against`.")
    for filter_name, cell_filter in (("where", expectation.where), ("minus", expectation.minus)):
        for key, value in cell_filter.items():
            if key not in levels:
                raise entries[filter_name].error(f"under `across`, {unknown('key', key, levels)}")
            if show(value) not in levels[key] and levels[key] != [ALL]:  # `all` depends on the profile.
                raise entries[filter_name].error(f"under `across`, {unknown(key, show(value), levels[key])}")
    if any(
        key not in expectation.where or show(expectation.where[key]) == show(value)
        for key, value in expectation.minus.items()
    ):
        raise entries["minus"].error("every key in `minus` must also be in `where`, with a different value.")
    if expectation.clipped_words and entries.keys() & {"metric", "measure"}:
        raise entries["clipped_words"].error("`clipped_words` cannot be combined with `metric` or `measure`.")
    uses_sweep_metric = not expectation.clipped_words and expectation.metric in (None, criterion.metric)
    margin = expectation.margin or (criterion.margin if uses_sweep_metric else None)
    if expectation.direction == "same" and not margin:
        raise entries["direction"].error("`same` needs a `margin`.")
    return expectation.model_copy(update={"against": against, "margin": margin})
