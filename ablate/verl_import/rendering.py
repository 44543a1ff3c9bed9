"""Renders the imported sweep as JSON, or as YAML with comments that say what happened to each key."""

import re
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

from ablate.terminal import printable
from ablate.verl_import.conversion import Conversion, ConvertedSetting

WIDTH = 120
SECTIONS = ("model", "lora", "data", "rewards", "rollout", "train", "eval")
UNQUOTED = re.compile(r"(?!(?i:null|true|false|yes|no|on|off)$)[A-Za-z_/][\w./-]*", re.ASCII)
HEADING: dict[str, Any] = {"profile": "own", "seeds": 5}
ARMS = """arms:
  verl: {}
  # Add an arm for each change that you want to test, such as:
  # half_lr: {train.lr: %s}
# Or, to learn which of these tricks matter, replace `arms` by:
# design: {leave_one_out: true}"""


def as_json(verl: Conversion) -> dict[str, Any]:
    text = as_yaml(verl)
    key_reports = [
        {"key": entry.key, "source": entry.origin.source, "line": entry.origin.line, "fate": fate.kind}
        | {"became": fate.became, "differences": fate.differences}
        | {"reason": fate.no_effect if fate.kind == "no_effect" else None}
        for entry, fate in verl.fates.items()
    ]
    base = {"tricks": [trick for trick, _ in _tricks(verl)]} | {name: each.value for name, each in _settings(verl)}
    all_settings = verl.settings | {f"tricks.{name}": each for name, each in verl.tricks.items()}
    return {
        "sweep": HEADING | {"base": base, "arms": {"verl": {}}},
        "yaml": text,
        "keys": key_reports,
        "defaults": [name for name, each in all_settings.items() if verl.is_default(each)],
        "differences": [{"text": text, "keys": affected_keys} for text, affected_keys in verl.differences.items()],
    }


def as_yaml(verl: Conversion) -> str:
    lines = ["# Imported from a verl config. Keys that it does not set have verl 0.9.1's defaults.", "#"]
    lines.append("# What differs from verl:")
    for difference, affected_keys in verl.differences.items():
        lines += _comment(difference + (f" ({', '.join(affected_keys)})" if affected_keys else ""), "# - ", "#   ")
    lines += ["", *(f"{key}: {_flow(value)}" for key, value in HEADING.items()), "base:", "  tricks:"]
    lines += [_with_default_comment(verl, f"    - {_flow(trick)}", setting) for trick, setting in _tricks(verl)]
    lines += [
        _with_default_comment(verl, f"  {_flow(name)}: {_flow(each.value)}", each) for name, each in _settings(verl)
    ]
    lines += [ARMS % _flow(verl.settings["train.lr"].value / 2), *_key_comments(verl)]
    return "\n".join(lines) + "\n"


def _tricks(verl: Conversion) -> list[tuple[Any, ConvertedSetting]]:
    return [({name: each.value} if each.value else name, each) for name, each in verl.tricks.items()]


def _settings(verl: Conversion) -> list[tuple[str, ConvertedSetting]]:
    return sorted(verl.settings.items(), key=lambda item: SECTIONS.index(item[0].partition(".")[0]))


def _with_default_comment(verl: Conversion, line: str, setting: ConvertedSetting) -> str:
    return f"{line:<46}  # verl's default" if verl.is_default(setting) else line


def _key_comments(verl: Conversion) -> Iterator[str]:
    translated = [(entry.key, fate.became) for entry, fate in verl.fates.items() if fate.kind == "translated"]
    if translated:
        yield "\n# Translated:"
    for key, became in translated:
        yield from _comment(f"{key} -> {', '.join(dict.fromkeys(became))}", "#   ", "#     ")
    by_reason: dict[str, list[str]] = {}
    for entry, fate in verl.fates.items():
        if fate.kind == "no_effect":
            by_reason.setdefault(fate.no_effect, []).append(entry.key)
    if by_reason:
        yield "\n# No effect on the result:"
    for reason, names in by_reason.items():
        yield from _comment(f"{reason}:", "#   ", "#   ")
        yield from _comment(", ".join(names), "#     ", "#     ")


def _comment(text: str, first_indent: str, later_indent: str) -> list[str]:
    text = printable(text).replace("\n", "\\n")
    return textwrap.wrap(
        text,
        WIDTH,
        initial_indent=first_indent,
        subsequent_indent=later_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _flow(value: Any) -> str:
    """One line of YAML. PyYAML would leave the string `1e-6` unquoted, and a sweep would read it as a number."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, str):
        return (
            value if UNQUOTED.fullmatch(value) else str(yaml.dump(value, default_style='"', width=sys.maxsize)).strip()
        )
    return "null" if value is None else str(value).lower()
