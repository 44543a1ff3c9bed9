"""The JSON Schema of a sweep file, made from the models and tables that read one.

It checks each value alone, and leaves how they combine to `ablate plan`. Any name may be a plug-in's trick or a
condition of the user's own profile, so two stricter overlays apply where the file has no such thing.
"""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from ablate.config.rewards import KINDS, FunctionReward
from ablate.config.sources import RowRange, Source
from ablate.errors import Origin
from ablate.recipe.registry import Catalogue, catalogue
from ablate.records.claims import Claim
from ablate.records.manifest import Criterion, Pilot
from ablate.spec import reward_specs
from ablate.spec.designs import MOST_FACTORS
from ablate.spec.profile import ALL, SHIPPED, load_profile
from ablate.spec.settings import (
    KEYS,
    OPTION,
    PERCENT,
    RELATIVE_KEY,
    REWARD_KEYS,
    SECTIONS,
    SOURCE_KEYS,
    TEXT_KEYS,
    TRICK,
    TRICK_KEYS,
)
from ablate.spec.space import Budget, SearchRange
from ablate.spec.spec import ARM_KEYS, MOST_RUNS, NOISE_SEEDS, SPEC_KEYS
from ablate.values import Value

Schema = dict[str, Any]
Schemas = dict[str, Schema]

# Names are read as they are written, so `2024` is text too.
TEXT: Schema = {"type": ["string", "number", "boolean"]}
NULL: Schema = {"type": "null"}
SINGLE: Schema = {"type": [*TEXT["type"], "null"]}
# Under `maxProperties: 1`, the YAML language server completes no key.
ONE_KEY: Schema = {"minProperties": 1, "if": {"minProperties": 2}, "then": {"maxProperties": 1}}
CONTROLS = ("noise", "random_reward")
MEANINGS = {
    "name": "Names the report's folder. By default, the file's name.",
    "question": "The report's title.",
    "profile": "A shipped profile or a file. By default, lab.",
    "plugins": "Python files with your own tricks.",
    "base": "Settings for every arm.",
    "arms": "Each arm's name and settings.",
    "design": "In place of `arms`: makes them over `base`.",
    "search": "In place of `arms`: finds the best settings, then compares them with `base`.",
    "tune": "A search for every arm, before the arms are compared.",
    "baseline": "The arm that the others are compared with. By default, the first.",
    "controls": "Arms whose result is known beforehand.",
    "across": "Values for conditions or dotted keys. Arms are compared inside each combination.",
    "seeds": "A count, a list, or a pilot whose spread fixes the count.",
    "spread": "The std of a score over seeds, from which `plan` gives the power.",
    "metric": "What a run is scored by.",
    "goal": "Whether higher or lower is better.",
    "margin": "A smaller effect does not matter.",
    "paired": "Pair the arms by seed.",
    "score_last": "How many of the last evaluations make a run's score.",
    "claims": "What you expect to find, for the report to check.",
}


def sweep_schema() -> Schema:
    """In draft 7, which is the latest that every editor reads."""
    known, definitions = catalogue(), _Definitions()
    profiles = sorted(path.stem for path in (SHIPPED / "profiles").glob("*.yaml"))
    conditions = _conditions(profiles)
    plugin_edit = rf"^tricks\.(?!{_first_word_in(known.tricks)})"
    own_condition = f"^(?!{_first_word_in([*SECTIONS, *TRICK_KEYS, *REWARD_KEYS, *conditions])})"
    keys = _config_keys(definitions) | _trick_keys(known, definitions)
    keys |= {name: _any_of(values, TEXT) for name, values in conditions.items()}
    patterns = {
        _starts_with(OPTION): TEXT,
        plugin_edit + "[^.]+$": {"type": "boolean"},
        plugin_edit + r"[^.]+\.": {},
        own_condition: TEXT,
    }
    entries = _own_entries(profiles) | definitions.places("", keys, patterns, closed=True)
    without_plugins = definitions.places("known_tricks_in_", _known_trick_keys(known), {plugin_edit: None})
    with_shipped_profile = definitions.places("shipped_conditions_in_", conditions, {own_condition: None})
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "An ablate sweep",
        **_mapping({key: entries[key] | {"description": MEANINGS[key]} for key in SPEC_KEYS}, optional=False),
        "oneOf": [_has(key, {"type": "object"}) for key in ARM_KEYS],
        "not": {"required": ["search", "tune"]},
        "allOf": [
            {"if": _has("plugins", {"not": {"enum": [None, []]}}), "else": {"properties": without_plugins}},
            {
                "if": {"properties": {"profile": {"enum": [*profiles, None, ""]}}},
                "then": {"properties": with_shipped_profile},
            },
        ],
        "definitions": definitions.by_name,
    }


class _Definitions:
    def __init__(self) -> None:
        self.by_name: Schemas = {}

    def add(self, name: str, schema: Schema) -> Schema:
        self.by_name[name] = schema
        return {"$ref": f"#/definitions/{name}"}

    def places(
        self, prefix: str, keys: Schemas, patterns: Mapping[str, Schema | None], *, closed: bool = False
    ) -> Schemas:
        """The sweep's entries that hold settings. A key is refused if the pattern that it matches has no schema."""

        def keyed(wrap: Callable[[Schema], Schema]) -> Schema:
            return {
                "properties": {key: wrap(schema) for key, schema in keys.items()},
                "patternProperties": {key: own is not None and wrap(own) for key, own in patterns.items()},
                "additionalProperties": not closed,
            }

        def some_or_all(value: Schema) -> Schema:
            return _any_of(_one_or_list(value), {"const": ALL})

        def ends_and_items(value: Schema) -> Schema:
            return {"items": value, "properties": {"low": value, "high": value}}

        values = {"type": "array", "items": SINGLE, "uniqueItems": True}
        axis = {"additionalProperties": _any_of(TEXT, values | {"minItems": 1})}
        dimension = {"additionalProperties": _any_of(values | {"minItems": 2}, _model(SearchRange))}
        settings = self.add(f"{prefix}settings", {"type": ["object", "null"], **keyed(dict)})
        axes = self.add(f"{prefix}axes", {"type": ["object", "null"], "allOf": [keyed(some_or_all), axis]})
        space = {"type": "object", "minProperties": 1, "allOf": [keyed(ends_and_items), dimension]}
        search = _mapping(_fields(Budget) | {"space": self.add(f"{prefix}space", space)}, ["space"])
        named = {"type": "object", "minProperties": 1, "additionalProperties": settings}
        tricks, recipe, without = (keys.get(key, {}) for key in ("tricks", "recipe", "without"))
        changes = _any_of({"type": ["array", "string"], "minItems": 1, "allOf": [tricks]}, named)
        designs = {
            "add_one": changes,
            "leave_one_out": _any_of(
                {"const": True}, {"type": "string", "allOf": [recipe]}, {"type": "array", "allOf": [without]}
            ),
            "ladder": changes,
            "scan": {"type": "object", **ONE_KEY, "allOf": [axes]},
            "factorial": changes | {"maxItems": MOST_FACTORS, "maxProperties": MOST_FACTORS},
        }
        return {
            "base": {"allOf": [settings]},
            "arms": named | {"type": ["object", "null"]},
            "design": _mapping(designs) | ONE_KEY,
            "across": {"allOf": [axes]},
            "search": search,
            "tune": search,
        }


def _own_entries(profiles: list[str]) -> Schemas:
    seed = {"type": "integer", "minimum": 0, "exclusiveMaximum": NOISE_SEEDS}
    return {
        **_fields(Criterion),
        **dict.fromkeys(("name", "question", "baseline"), SINGLE),
        "profile": _any_of({"enum": profiles}, SINGLE),
        "plugins": _any_of(_one_or_list(TEXT), NULL),
        "controls": _any_of(_one_or_list({"enum": list(CONTROLS)}), NULL),
        "seeds": _any_of(
            {"type": "integer", "minimum": 1, "maximum": MOST_RUNS},
            {"type": "array", "items": seed, "minItems": 1, "uniqueItems": True},
            _model(Pilot),
        ),
        "spread": {"type": ["number", "null"], "exclusiveMinimum": 0},
        "claims": _any_of(_one_or_list(_model(Claim)), NULL),
    }


def _conditions(profiles: list[str]) -> Schemas:
    """Of all the shipped profiles, because `--profile` may choose another than the file does."""
    values: dict[str, list[str]] = {}
    for name in profiles:
        profile = load_profile(str(SHIPPED / "profiles" / f"{name}.yaml"), SHIPPED, Origin(name))
        for condition, offered in profile.conditions.items():
            values.setdefault(condition, []).extend(offered)
    return {condition: {"enum": list(dict.fromkeys(offered))} for condition, offered in values.items()}


def _config_keys(definitions: _Definitions) -> Schemas:
    """Every dotted key, and every section."""
    parts = {key: definitions.add(f"source.{key}", schema) for key, schema in _source_parts().items()}
    source = definitions.add("source", _any_of(parts["path"], _mapping(parts)))
    rewards = definitions.add("rewards", _one_or_list(definitions.add("reward", _reward()), least=1))
    keys = dict.fromkeys(REWARD_KEYS, rewards) | dict.fromkeys(SOURCE_KEYS, source)
    keys["data.eval"] = definitions.add("data.eval", _one_or_list(source))
    keys |= {f"{key}.{part}": schema for key in SOURCE_KEYS for part, schema in parts.items()}
    keys[OPTION.rstrip(".")] = {"type": ["object", "null"], "additionalProperties": TEXT}
    for key in [key for key in KEYS if key not in keys]:
        section, _, name = key.partition(".")
        schema = _fields(SECTIONS[section])[name]
        if "default" in schema:
            schema = schema | {"description": f"{json.dumps(schema['default'])}, unless the profile sets it."}
        if key == RELATIVE_KEY:
            schema = _any_of(schema, {"type": "string", "pattern": f"^{PERCENT}$"}) | {
                "description": schema["description"]
            }
        keys[key] = definitions.add(key, _as_written(schema) if key in TEXT_KEYS else schema)
    for section in SECTIONS:
        head = f"{section}."
        inner = _mapping({key.removeprefix(head): schema for key, schema in keys.items() if key.startswith(head)})
        if OPTION.startswith(head):
            inner["patternProperties"] = {_starts_with(OPTION.removeprefix(head)): TEXT}
        keys[section] = definitions.add(section, inner)
    return keys


def _source_parts() -> Schemas:
    wanted = _any_of(_one_or_list(SINGLE), _model(RowRange))
    return {key: _as_written(schema) for key, schema in _fields(Source).items()} | {
        "path": _one_or_list(TEXT, least=1),
        "where": {"type": ["object", "null"], "additionalProperties": wanted},
    }


def _reward() -> Schema:
    def settings(kind: type[Value], *named: str) -> Schema:
        fields = {key: schema for key, schema in _fields(kind).items() if key not in ("kind", "code", *named)}
        texts = {key: _as_written(fields[key]) for key in reward_specs.TEXT_KEYS if key in fields}
        return _mapping(fields | texts, [key for key in _required(kind) if key in fields])

    file, function = r"\.py$", r"^(?!.*\.py$).+:[^\s:./-]+$"
    return _any_of(
        {"enum": [name for name, kind in KINDS.items() if not _required(kind)]},
        {"type": "string", "pattern": f"{file}|{function}", "description": "Your own: FILE.py or FILE.py:FUNCTION."},
        {
            **_mapping({name: settings(kind) for name, kind in KINDS.items()}, optional=False),
            "patternProperties": {
                file: settings(FunctionReward, "path"),
                function: settings(FunctionReward, "path", "call"),
            },
            **ONE_KEY,
        },
    )


def _trick_keys(known: Catalogue, definitions: _Definitions) -> Schemas:
    """They offer the known names, and let others through."""
    about = {name: inspect.cleandoc(kind.__doc__ or "") for name, kind in known.tricks.items()}
    members = {name: ", ".join(map(str, known.named_recipe(name))) or "No tricks." for name in known.recipes}
    keys, listed = {}, {}
    for name, kind in known.tricks.items():
        described = {"description": about[name]}
        parameters = {
            key: definitions.add(f"{TRICK}{name}.{key}", described | schema) for key, schema in _fields(kind).items()
        }
        listed[name] = _mapping(parameters, _required(kind)) | described
        keys[TRICK + name] = definitions.add(TRICK + name, {"type": "boolean"} | described)
        keys |= {f"{TRICK}{name}.{key}": schema for key, schema in parameters.items()}

    def name_among(meanings: dict[str, str]) -> Schema:
        return _any_of({"enum": list(meanings), "enumDescriptions": list(meanings.values())}, {"type": "string"})

    with_parameters = {
        "type": "object",
        "properties": listed,
        "additionalProperties": {"type": ["object", "null"]},
        **ONE_KEY,
    }
    trick = definitions.add("trick", _any_of(name_among(members | about), with_parameters))
    return keys | {
        "recipe": definitions.add("recipe", name_among(members)),
        "tricks": definitions.add("tricks", _any_of(_one_or_list(trick), NULL)),
        "without": definitions.add("without", _any_of(_one_or_list(definitions.add("name", name_among(about))), NULL)),
    }


def _known_trick_keys(known: Catalogue) -> Schemas:
    name = {"enum": list(known.tricks)}
    trick = _any_of({"enum": list({**known.tricks, **known.recipes})}, {"type": "object", "propertyNames": name})
    return {
        "recipe": {"enum": list(known.recipes)},
        "tricks": _any_of(_one_or_list(trick), NULL),
        "without": _any_of(_one_or_list(name), NULL),
    }


class _Tolerant(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        """An installed plug-in's parameter may have any type."""
        return {}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@cache
def _fields(kind: type[Value]) -> Schemas:
    whole = kind.model_json_schema(schema_generator=_Tolerant)

    def inlined(part: Any, within: tuple[str, ...]) -> Any:
        if isinstance(part, list):
            return [inlined(item, within) for item in part]
        if not isinstance(part, dict):
            return part
        own = {key: inlined(value, within) for key, value in part.items() if key not in ("$ref", "$defs")}
        name = part.get("$ref", "").rpartition("/")[2]
        return inlined(whole["$defs"][name], (*within, name)) | own if name and name not in within else own

    fields: Schemas = inlined(whole, ())["properties"]
    return fields


def _required(kind: type[Value]) -> list[str]:
    return [key for key, info in kind.model_fields.items() if info.is_required()]


def _model(kind: type[Value]) -> Schema:
    return _mapping(_fields(kind), _required(kind), optional=False)


def _as_written(schema: Schema) -> Schema:
    """Lets a number stand for text. Patterns go, because `\\w` is only ASCII in an editor."""
    if "anyOf" in schema:
        return schema | {"anyOf": list(map(_as_written, schema["anyOf"]))}
    if schema.get("type") != "string" or "enum" in schema:
        return schema
    return {key: value for key, value in schema.items() if key != "pattern"} | TEXT


def _mapping(properties: Schemas, required: Iterable[str] = (), *, optional: bool = True) -> Schema:
    """With no other keys. If it is `optional` and nothing is required, nothing at all stands for an empty one."""
    needs = {"required": keys} if (keys := list(required)) else {}
    kind = ["object", "null"] if optional and not needs else "object"
    return {"type": kind, "properties": properties, "additionalProperties": False, **needs}


def _any_of(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _one_or_list(item: Schema, least: int = 0) -> Schema:
    return _any_of(item, {"type": "array", "items": item, **({"minItems": least} if least else {})})


def _has(key: str, value: Schema) -> Schema:
    return {"required": [key], "properties": {key: value}}


def _first_word_in(names: Iterable[str]) -> str:
    return rf"({'|'.join(dict.fromkeys(name.partition('.')[0] for name in names))})(\.|$)"


def _starts_with(prefix: str) -> str:
    return "^" + prefix.replace(".", r"\.")
