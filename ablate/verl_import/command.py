"""Reads a config file and overrides into dotted keys, merging them as Hydra does."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ablate.errors import InputError, Origin
from ablate.spec.paths import missing_path
from ablate.spec.yaml_nodes import Node, load_file
from ablate.verl_import.launch_line import LaunchLine, default_config, split_launch_line
from ablate.verl_import.override_values import parse_value

OVERRIDE = re.compile(r"(~|\+{0,2})([\w.@/-]+)(?:=(.*))?", re.DOTALL)
CONFIG_FLAGS = {"--config-name": "name", "-cn": "name", "--config-path": "path", "-cp": "path"}
CONFIG_FLAGS |= {"--config-dir": "dir", "-cd": "dir"}
MAIN_MODULES = re.compile(r"(.*\.)?verl\.trainer\.main_ppo(_sync|_v0)?")
BUILT_IN_CONFIG = re.compile(r"ppo_(?:(megatron)_)?trainer")
MAX_FILES = 100
DUMP_CONFIG_HINT = "Add `--cfg job` to verl's command to print the whole config, and import that instead."
# verl reads YAML 1.1, where these are booleans or numbers unless quoted. Our YAML reader does not record quoting.
AMBIGUOUS = re.compile(r"yes|no|on|off|[-+]?(\.inf|\.nan|\d+(_\d+)+|0\d+)", re.IGNORECASE)
PASSED_THROUGH = re.compile(r"\.(reward_kwargs|apply_chat_template_kwargs)(\.|$)")


@dataclass(eq=False)
class Entry:
    """One key that the user set."""

    value: Any
    origin: Origin
    error: str = ""
    """Why the value cannot be used. This is ignored if the key has no effect."""
    is_deleted: bool = False

    @property
    def key(self) -> str:
        return self.origin.key


@dataclass
class Command:
    line: LaunchLine
    flags: dict[str, str] = field(default_factory=dict)
    """The values of --config-name, --config-path and --config-dir, by the last word of the flag."""
    given_file: Path | None = None
    overrides: list[re.Match[str]] = field(default_factory=list)
    written: list[Entry] = field(default_factory=list)
    current: dict[str, Entry] = field(default_factory=dict)
    """The entries that no later entry overrides."""
    errors: list[InputError] = field(default_factory=list)
    files_read: list[Path] = field(default_factory=list)
    config_error: InputError | None = None
    """Why the config files could not be read. verl itself may still be able to read them."""
    _sections: set[str] = field(default_factory=set)

    @property
    def runs_main_ppo(self) -> bool:
        return bool(MAIN_MODULES.fullmatch(self.line.module))

    def add(self, entry: Entry) -> None:
        self.written.append(entry)
        is_new_argument = "function.reward_kwargs." in entry.key and entry.key not in self._sections
        if entry.value == "???" or (entry.value == {} and not is_new_argument):  # Merging these changes nothing.
            return
        parts = entry.key.split(".")
        parents = [".".join(parts[:end]) for end in range(1, len(parts))]
        candidates = self.current if entry.key in self._sections else ()
        children = [key for key in candidates if key.startswith(f"{entry.key}.")]
        for key in (*parents, *children):
            self.current.pop(key, None)
        self._sections.update(parents)
        self.current[entry.key] = entry


def read_command(arguments: Sequence[str]) -> Command:
    command = Command(split_launch_line(arguments))
    if not command.line.hydra_words and command.runs_main_ppo:
        raise InputError("give verl's YAML file, overrides such as algorithm.adv_estimator=grpo, or both.")
    _sort_words(command)
    try:
        _add_main_config(command)
    except InputError as error:
        command.config_error = error
    for match in command.overrides:
        _add_override(command, *match.groups())
    return command


def _sort_words(command: Command) -> None:
    files: list[Path] = []
    remaining = iter(command.line.hydra_words)
    for word in remaining:
        flag, _, value = word.partition("=")
        if flag in CONFIG_FLAGS:
            command.flags[CONFIG_FLAGS[flag]] = value or next(remaining, "")
        elif word.startswith("-"):
            raise InputError(f"{flag} is not a supported flag. Remove it.")
        elif os.path.isfile(os.path.expanduser(word)) or ("=" not in word and word.endswith((".yaml", ".yml"))):
            files.append(Path(os.path.expanduser(word)))
        elif (match := OVERRIDE.fullmatch(word)) and (match[3] is not None or match[1] == "~"):
            command.overrides.append(match)
        else:
            raise InputError(f"{word!r:.80} is neither a YAML file nor a key=value override.")
    if len(files) + bool(command.flags) > 1:
        raise InputError("give only one config file.")
    command.given_file = next(iter(files), None)


def _add_main_config(command: Command) -> None:
    if path := command.given_file:
        if not os.path.exists(path):
            raise InputError(missing_path("file", path))
        _add_file(command, path, "")
        return
    module_file = command.line.module_file()
    default = default_config(module_file) if module_file and not command.runs_main_ppo else None
    name = command.flags.get("name") or (default[1] if default else "ppo_trainer" if command.runs_main_ppo else None)
    if name is None:
        raise InputError(
            f"the config of {command.line.module} was not found. Give its YAML file too, before the overrides, or "
            "run this in the folder where you start verl."
        )
    # Hydra resolves --config-path from the module's folder, and --config-dir from the working folder.
    folders = [Path(command.flags[flag]) for flag in ("path", "dir") if flag in command.flags]
    if module_file and not (command.runs_main_ppo and BUILT_IN_CONFIG.fullmatch(name.removesuffix(".yaml"))):
        usual_folder = default[0] if default else module_file.parent / "config"
        folders.insert(0, module_file.parent / command.flags["path"] if "path" in command.flags else usual_folder)
    file_name = name.removesuffix(".yaml") + ".yaml"
    folder = next((each for each in folders if os.path.isfile(each / file_name)), folders[-1] if folders else Path())
    if command.flags or not command.runs_main_ppo:
        _add_config(command, folder, name, "", Origin("command line", key="--config-name"))


def _add_override(command: Command, prefix: str, key: str, text: str | None) -> None:
    origin = Origin("command line", key=key)
    if prefix == "~":
        command.add(Entry(None, origin, is_deleted=True))
        return
    try:
        _add_node(command, key, _as_node(parse_value(text or ""), origin))
    except InputError as error:
        command.errors.append(InputError(error.message, origin))


def _as_node(value: Any, origin: Origin) -> Node:
    if isinstance(value, dict):
        return Node({key: _as_node(child, origin) for key, child in value.items()}, origin)
    return Node([_as_node(each, origin) for each in value] if isinstance(value, list) else value, origin)


def _add_node(command: Command, key: str, node: Node) -> None:
    origin, is_passed_through = Origin(node.origin.source, node.origin.line, key), PASSED_THROUGH.search(key)
    if isinstance(node.value, dict) and node.value:
        if is_passed_through and any("." in name for name in node.value):
            command.errors.append(InputError("a key in this mapping contains a dot, which is not supported.", origin))
        for name, child in node.value.items():
            _add_node(command, f"{key}.{name}", child)
    elif is_passed_through and any(AMBIGUOUS.fullmatch(each.written) for each in node.items()):
        error = "YAML 1.1 and 1.2 read this differently. Write true, false or a plain number, or give an override."
        command.add(Entry(node.to_python(), origin, error))
    else:
        command.add(Entry(node.to_python(), origin))


def _add_file(command: Command, path: Path, package: str) -> None:
    command.files_read.append(path)
    if len(command.files_read) > MAX_FILES:
        raise InputError(
            f"`defaults` leads to more than {MAX_FILES} files. Does a file include itself?", Origin(str(path))
        )
    entries = dict(load_file(path).mapping())
    empty = Node(None, Origin(str(path)))
    included = entries.pop("defaults", empty).items()
    self_entry = next((item for item in included if item.value == "_self_"), empty)
    for item in included if self_entry is not empty else [*included, self_entry]:
        if item is self_entry:
            for key, node in entries.items():
                _add_node(command, package + key, node)
        else:
            _include(command, item, path.parent, package)


def _include(command: Command, item: Node, folder: Path, package: str) -> None:
    """One entry of a `defaults` list: `name`, or `group@package: name`."""
    if not isinstance(item.value, dict):
        _add_config(command, folder, item.text(), package, item.origin)
        return
    for heading, choice in item.value.items():
        group, _, subpackage = heading.partition("@")
        if group.removeprefix("override ") == "model_engine":
            _add_node(command, "model_engine", choice)
        elif not group.removeprefix("override ").startswith("hydra/"):
            name = choice.text().replace("${model_engine}", "dp")  # Any other engine is refused.
            _add_config(command, folder / group, name, f"{package}{subpackage or group}.", item.origin)


def _add_config(command: Command, folder: Path, name: str, package: str, origin: Origin) -> None:
    name = name.removesuffix(".yaml")
    if os.path.isfile(path := folder / f"{name}.yaml"):
        _add_file(command, path, package)
    elif not (built_in := BUILT_IN_CONFIG.fullmatch(name)) or package:
        raise InputError(f"there is no file {str(path)!r}. {DUMP_CONFIG_HINT}", origin)
    elif command.written:
        raise InputError(f"{name} comes after other settings, and would override them. Put it first.", origin)
    elif built_in[1]:
        command.add(Entry(built_in[1], Origin(origin.source, origin.line, "model_engine")))
