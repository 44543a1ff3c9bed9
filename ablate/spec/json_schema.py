"""Building blocks for JSON Schemas, and the conversion of pydantic models to them."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from ablate.values import Value

Schema = dict[str, Any]
Schemas = dict[str, Schema]

# Names are read exactly as written, so `2024` also counts as text.
TEXT: Schema = {"type": ["string", "number", "boolean"]}
NULL: Schema = {"type": "null"}
SINGLE: Schema = {"type": [*TEXT["type"], "null"]}
# A plain `maxProperties: 1` would stop the YAML language server from completing keys.
ONE_KEY: Schema = {"minProperties": 1, "if": {"minProperties": 2}, "then": {"maxProperties": 1}}


class _LenientGenerator(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        """Accept any value, because an installed plug-in's parameter may have any type."""
        return {}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@cache
def field_schemas(kind: type[Value]) -> Schemas:
    full_schema = kind.model_json_schema(schema_generator=_LenientGenerator)

    def inlined(part: Any, enclosing_refs: tuple[str, ...]) -> Any:
        if isinstance(part, list):
            return [inlined(item, enclosing_refs) for item in part]
        if not isinstance(part, dict):
            return part
        siblings = {key: inlined(value, enclosing_refs) for key, value in part.items() if key not in ("$ref", "$defs")}
        name = part.get("$ref", "").rpartition("/")[2]
        return (
            inlined(full_schema["$defs"][name], (*enclosing_refs, name)) | siblings
            if name and name not in enclosing_refs
            else siblings
        )

    fields: Schemas = inlined(full_schema, ())["properties"]
    return fields


def required_fields(kind: type[Value]) -> list[str]:
    return [key for key, info in kind.model_fields.items() if info.is_required()]


def model_schema(kind: type[Value]) -> Schema:
    return object_schema(field_schemas(kind), required_fields(kind), optional=False)


def accept_any_scalar(schema: Schema) -> Schema:
    """Accept numbers and booleans as text. Drop any pattern, because `\\w` matches only ASCII in editors."""
    if "anyOf" in schema:
        return schema | {"anyOf": list(map(accept_any_scalar, schema["anyOf"]))}
    if schema.get("type") != "string" or "enum" in schema:
        return schema
    return {key: value for key, value in schema.items() if key != "pattern"} | TEXT


def object_schema(properties: Schemas, required: Iterable[str] = (), *, optional: bool = True) -> Schema:
    """Return an object schema that allows no other keys. If `optional` and no key is required, it also allows null."""
    requirement = {"required": keys} if (keys := list(required)) else {}
    kind = ["object", "null"] if optional and not requirement else "object"
    return {"type": kind, "properties": properties, "additionalProperties": False, **requirement}


def any_of(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def one_or_list(item: Schema, min_items: int = 0) -> Schema:
    return any_of(item, {"type": "array", "items": item, **({"minItems": min_items} if min_items else {})})


def has_key(key: str, value: Schema) -> Schema:
    return {"required": [key], "properties": {key: value}}


def first_segment_pattern(names: Iterable[str]) -> str:
    return rf"({'|'.join(dict.fromkeys(name.partition('.')[0] for name in names))})(\.|$)"


def prefix_pattern(prefix: str) -> str:
    return "^" + prefix.replace(".", r"\.")
