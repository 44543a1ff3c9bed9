"""The base of every value that a user writes: frozen, strictly typed, with no unknown keys."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from ablate.errors import InputError, unknown

STRICT = ConfigDict(strict=True, allow_inf_nan=False)
V = TypeVar("V", bound="Value")


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", **STRICT)


class FieldError(InputError):
    """One field of a value is wrong."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.field = field
        self.reason = reason


def build(kind: type[V], fields: Mapping[str, Any], *, noun: str = "key") -> V:
    """Validate `fields` as `kind`, or raise an `InputError` about the first fault."""
    for key in fields:
        if key not in kind.model_fields:
            raise InputError(unknown(noun, key, kind.model_fields))
    try:
        return kind.model_validate(dict(fields))
    except ValidationError as error:
        location = error.errors()[0]["loc"]
        raise (FieldError(str(location[0]), explain(error)) if location else InputError(explain(error))) from None


def explain(error: ValidationError) -> str:
    """Pydantic's first complaint as a plain clause."""
    fault = error.errors()[0]
    if fault["type"] == "missing":
        return "must be given."
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    if fault["type"] == "literal_error" and isinstance(fault["input"], str):
        return unknown("value", fault["input"], str(fault["ctx"]["expected"]).split("'")[1::2])
    return f"{fault['msg'].removeprefix('Input ')}, but is {fault['input']!r:.80}."
