"""Refuses a command line that would make arms or cells alike, and so compare a thing with itself."""

from collections.abc import Iterable, Sequence

from ablate.errors import InputError, Origin
from ablate.spec.merge import Draft
from ablate.spec.settings import SOURCE_KEYS, TRICK
from ablate.spec.spec import Spec

# What a profile's conditions mean. Whatever else it sets with them, such as a learning rate, may be overridden.
DEFINING_KEYS = ("model.path", *SOURCE_KEYS)


def refuse_erasure(spec: Spec, before: Sequence[Draft], after: Sequence[Draft]) -> None:
    """`before` and `after` hold each arm of each cell, without and with the overrides."""
    keys = list(dict.fromkeys(key for draft in (*before, *after) for key in draft.settings))
    varied = [*(layer for arm in spec.arms.values() for layer in arm.layers), *(layer for _, layer in spec.cells)]
    declared = {*DEFINING_KEYS, *(key for layer in varied for key in (*layer.conditions, *layer.settings))}
    some_became_alike = _variety(after, keys) < _variety(before, keys)
    for key in (*spec.profile.conditions, *keys):
        matters = some_became_alike or key in declared or key.startswith(TRICK)
        if matters and _variety(after, [key]) < _variety(before, [key]):
            mend = f"To run one cell, use across.{key}=VALUE." if key in spec.cells[0][0] else "Edit the sweep instead."
            raise InputError(
                f"the sweep's arms or cells differ in this, and the override would erase the difference. {mend}",
                Origin("command line", key=key),
            )


def _variety(drafts: Iterable[Draft], keys: Sequence[str]) -> int:
    return len({repr([draft.value(key) for key in keys]) for draft in drafts})
