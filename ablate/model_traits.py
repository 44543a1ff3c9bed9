"""What a model's files ask of a trainer. Planning reads them too, so this module does not import transformers."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from ablate.errors import InputError

EAGER_OPTIONS = ("attn_logit_softcapping", "alibi")
"""Config options that transformers' default attention ignores or misapplies."""
_MARKER = r"<[|\uff5c][^<>]+>|</?[a-z_]+>|\[/?[A-Z_]+\]"
_REASONING_TAG = re.compile("think|thought|reason|answer|solution", re.IGNORECASE)
_END_OF_TURN = re.compile(r"im_end|eot|end_of_turn|\|end\|", re.IGNORECASE)
Render = Callable[[list[dict[str, str]]], str]


def needs_eager_attention(folder: Path) -> bool:
    return any(config.get(option) for config in _configs(folder) for option in EAGER_OPTIONS)


def quantisation(folder: Path) -> str | None:
    """The method by which the model's config says that its weights are quantised."""
    keys = ("quantization_config", "compression_config", "quantization")
    settings = next((config[key] for config in _configs(folder) for key in keys if config.get(key)), None)
    return settings and str(settings.get("quant_method", "an unnamed method") if type(settings) is dict else settings)


def context_length(folder: Path) -> int:
    """The most tokens that the model takes, or 0 if its config does not say so under a usual name."""
    lengths = [config.get(key) for config in _configs(folder) for key in ("max_position_embeddings", "n_positions")]
    return next((length for length in lengths if type(length) is int), 0)


def declared_stop_ids(folder: Path) -> set[int]:
    """A chat model may list a second EOS in its generation config."""
    declared = [config.get("eos_token_id") for config in (*_configs(folder), read(folder, "generation_config.json"))]
    return {id_ for ids in declared if ids is not None for id_ in (ids if isinstance(ids, list) else [ids])}


def turn_end(render: Render, added_tokens: Collection[str], stop_tokens: Collection[str]) -> str | None:
    """The marker with which a chat template ends the assistant's turn, unless generation already stops there."""
    turns = [{"role": role, "content": f"TURN{n}"} for n, role in enumerate(("user", "assistant", "user"))]
    try:
        last, between = (render(turns[:end]).partition("TURN1")[2].partition("TURN2")[0] for end in (2, 3))
    except Exception:  # A template can raise anything. Rendering a real prompt reports it.
        return None
    present = sorted((x for x in added_tokens if x.strip() and x in last + between), key=len, reverse=True)
    marker = re.search("|".join([*map(re.escape, present), _MARKER]), last + between)
    if not marker or marker.group() in stop_tokens:
        return None
    is_followed_by_a_stop = any(token and token in between for token in stop_tokens)
    return None if is_followed_by_a_stop and not _END_OF_TURN.search(marker.group()) else marker.group()


def visible_tags(special_tokens: Collection[str], control_tokens: Collection[str]) -> set[str]:
    """The special tokens that structure a response, as `<think>` does. Rewards must see them."""
    tokens = set(special_tokens) - {*control_tokens, "<s>", "</s>"}
    opening = {token for token in tokens if f"{token[:1]}/{token[1:]}" in tokens}
    return {token for token in tokens if _REASONING_TAG.search(token) or token.replace("/", "", 1) in opening}


def corrections(folder: Path, *, chat: bool) -> list[str]:
    """The traits of this model that release 0.1.0 mishandled."""
    settings = read(folder, "special_tokens_map.json") | read(folder, "tokenizer_config.json")
    added = {int(id_): token for id_, token in settings.get("added_tokens_decoder", {}).items()}
    added = added or {token["id"]: token for token in read(folder, "tokenizer.json").get("added_tokens", ())}
    named = {key: x["content"] if type(x) is dict else x for key, x in settings.items() if key.endswith("_token")}
    named = {key: text for key, text in named.items() if isinstance(text, str)}
    stops = {named.get("eos_token", ""), *(added[id_]["content"] for id_ in declared_stop_ids(folder) & added.keys())}
    render = _renderer(folder, settings, named) if chat else None
    traits = {
        "attention": needs_eager_attention(folder),
        "tags": visible_tags([x["content"] for x in added.values() if x.get("special")], {*named.values(), *stops}),
        "turn end": render and turn_end(render, [token["content"] for token in added.values()], stops),
    }
    return [name for name, applies in traits.items() if applies]


def files_in_subfolders(folder: Path) -> Iterator[Path]:
    """Those that transformers may read. Others, such as a trainer's `checkpoint-500`, are not part of the model."""
    configs = read(folder, "config.json"), read(folder, "tokenizer_config.json")
    names = [value for config in configs for value in config.values() if isinstance(value, str)]
    for index in folder.glob("*.index.json"):
        names += read(folder, index.name).get("weight_map", {}).values()
    yield from (folder / x for x in set(names) if re.fullmatch(r"[\w.-]+(/[\w.-]+)+", x) and (folder / x).is_file())
    yield from folder.glob("additional_chat_templates/*")
    if any("auto_map" in config for config in configs):  # The model's own code may read anything.
        for subfolder in (x for x in folder.glob("[!._]*/") if not any(x.glob("*config.json"))):
            yield from (file for file in subfolder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)


def read(folder: Path, name: str) -> dict[str, Any]:
    try:
        return {**json.loads((folder / name).read_bytes())}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise InputError(f"{folder / name} is not a JSON object.") from None


def _configs(folder: Path) -> list[dict[str, Any]]:
    config = read(folder, "config.json")
    return [config, config.get("text_config") or {}]


def _renderer(folder: Path, settings: dict[str, Any], named_tokens: dict[str, str]) -> Render | None:
    file = folder / "chat_template.jinja"
    template = file.read_text(encoding="utf-8") if file.is_file() else settings.get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    if not template:
        return None
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    source = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)
    variables = {"add_generation_prompt": False, "tools": None, "documents": None, "strftime_now": str, **named_tokens}
    return lambda messages: jinja.from_string(source).render(messages=messages, **variables)
