"""The base class for all user-written settings: frozen, strictly typed, and rejecting unknown keys."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from ablate.errors import InputError, unknown

STRICT = ConfigDict(strict=True, allow_inf_nan=False)
V = TypeVar("V", bound="Value")


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", **STRICT)


class FieldError(InputError):
    """One field of a `Value` is invalid."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.field = field
        self.reason = reason


def build(value_type: type[V], fields: Mapping[str, Any], *, noun: str = "key") -> V:
    """Validate `fields` as a `value_type`, or raise an `InputError` that describes the first problem."""
    for key in fields:
        if key not in value_type.model_fields:
            raise InputError(unknown(noun, key, value_type.model_fields))
    try:
        return value_type.model_validate(dict(fields))
    except ValidationError as error:
        location = error.errors()[0]["loc"]
        raise (FieldError(str(location[0]), explain(error)) if location else InputError(explain(error))) from None


def explain(error: ValidationError) -> str:
    """Reword pydantic's first validation error as a clause that follows the field's name."""
    details = error.errors()[0]
    if details["type"] == "missing":
        return "must be given."
    if details["type"] == "value_error":
        return str(details["ctx"]["error"])
    if details["type"] == "literal_error" and isinstance(details["input"], str):
        return unknown("value", details["input"], str(details["ctx"]["expected"]).split("'")[1::2])
    return f"{details['msg'].removeprefix('Input ')}, but is {details['input']!r:.80}."
