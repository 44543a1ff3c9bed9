"""The tricks of a recipe in their slots, and the checked way in which each is called."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Set
from typing import TYPE_CHECKING, Any, TypeVar

from ablate.errors import InputError, unknown
from ablate.recipe import slots
from ablate.recipe.inputs import KEYWORDS, ON_REQUEST, Inputs, MissingInputError
from ablate.recipe.tally import Tally
from ablate.recipe.trick import Trick

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T", bound=Trick)


class SlotTable:
    def __init__(self, tricks: Iterable[Trick], tally: Tally | None) -> None:
        # A fixed order makes even the rounding independent of the order in which the tricks were listed.
        self.tricks = tuple(sorted(tricks, key=_position))
        self.tally = tally
        _refuse_conflicts(self.tricks)

    def of(self, slot: type[T]) -> list[T]:
        return [trick for trick in self.tricks if isinstance(trick, slot)]

    def note(self, metric: str, values: Tensor, where: Tensor | None = None) -> None:
        if self.tally is not None:
            self.tally.add(metric, values, where)


def ask(method: Callable[..., Tensor], *arguments: Any, like: Tensor) -> Tensor:
    """Call a trick's method for a tensor of the shape of `like`. In place of [B, T] it may give [B] or [B, 1]."""
    name = getattr(method, "__self__").name  # noqa: B009 (A bound method's type does not say that it is one.)
    edits = _edits(arguments)
    try:
        answer = method(*arguments)
    except MissingInputError as missing:
        in_sweeps = "must list it in `needs`" if missing.name in ON_REQUEST else "does not get it in this slot"
        raise InputError(
            f"{name} needs `{missing.name}`. Pass it as a keyword. In a sweep, a trick {in_sweeps}."
        ) from None
    if _edits(arguments) != edits:
        raise InputError(f"{name}.{method.__name__} changed an input in place, which others read too. Clone it first.")
    shape = getattr(answer, "shape", None)
    if shape == like.shape:
        return answer
    if like.ndim == 2 and shape in ((len(like),), (len(like), 1)):
        return answer.reshape(len(like), 1).expand(like.shape)
    given = type(answer).__name__ if shape is None else f"shape {list(shape)}"
    raise InputError(f"{name}.{method.__name__} must return a tensor of shape {list(like.shape)}, but gave {given}.")


def conflict(first: Trick, second: Trick) -> bool:
    """Whether no recipe may hold both. What one of them lacks even alone is not the other's doing."""
    shared = set(slots.slots_of(type(first))) & set(slots.slots_of(type(second)))
    return any(not slot.takes_several for slot in shared) or any(
        one.clash((other,)) not in (None, one.clash(())) for one, other in ((first, second), (second, first))
    )


def _edits(arguments: tuple[Any, ...]) -> int:
    """How often the tensors among these have been written to, by torch's own count."""
    values = [value for each in arguments for value in (vars(each).values() if isinstance(each, Inputs) else [each])]
    return sum(value._version for value in values if hasattr(value, "is_inference") and not value.is_inference())


def _position(trick: Trick) -> tuple[int, str]:
    return slots.SLOTS.index(slots.slots_of(type(trick))[0]), trick.name


def _refuse_conflicts(tricks: tuple[Trick, ...]) -> None:
    for name, count in Counter(trick.name for trick in tricks).items():
        if count > 1:
            raise _error_in([name], f"{name} is listed twice. Keep one.")
    for slot in slots.SLOTS:
        names = [trick.name for trick in tricks if isinstance(trick, slot.kind)]
        if len(names) > 1 and not slot.takes_several:
            raise _error_in(
                names, f"{' and '.join(names)} both fill the {slot.name} slot, which takes one. Remove one."
            )
    for trick in tricks:
        if not isinstance(trick.needs, Set):
            raise _error_in([trick.name], f"{trick.name}: `needs` must be a property that gives a set of names.")
        for need in trick.needs - ON_REQUEST - {*KEYWORDS}:
            raise _error_in([trick.name], f"{trick.name}: {unknown('need', need, ON_REQUEST)}")
        others = tuple(other for other in tricks if other is not trick)
        if reason := trick.clash(others):
            rivals = [other.name for other in others if conflict(trick, other)]
            raise _error_in([trick.name, *rivals], f"{trick.name} does not fit this recipe: {reason}")


def _error_in(trick_names: list[str], message: str) -> InputError:
    return InputError(message, keys=[f"tricks.{name}" for name in trick_names])
