"""Reads the `command.*` keys, which make each run the user's own program."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ablate.config.command import OUT, CommandConfig
from ablate.errors import unknown
from ablate.spec.yaml_nodes import Node

COMMAND = "command"
RUN, ARGS, OPTIONS, ENV, INPUTS, GPUS = (
    f"{COMMAND}.{name}" for name in ("run", "args", "options", "env", "inputs", "gpus")
)
PASSED_ON = re.compile(r"(^|\.)command\.(run|args|options|env|inputs)(\.|$)")
RANGE_FIELD = re.compile(r"^(search|tune)\.space\..*\.(low|high|log)$")
SHELL_WORDS = ("|", "||", "&&", ">", ">>", "2>&1", "&>", "<")
NO_SHELL = "No shell is involved"


def is_command_key(key: str) -> bool:
    return key.partition(".")[0] == COMMAND


def has_command(keys: Iterable[str]) -> bool:
    return any(map(is_command_key, keys))


def with_words_as_text(node: Node) -> Node:
    """Make text of every value that goes to the program, so that `3.10` stays so in labels, trials and follow-ups."""
    if isinstance(node.value, dict):
        return replace(node, value={key: with_words_as_text(child) for key, child in node.value.items()})
    if isinstance(node.value, list):
        return replace(node, value=list(map(with_words_as_text, node.value)))
    is_word = node.value is not None and PASSED_ON.search(node.origin.key) and not RANGE_FIELD.match(node.origin.key)
    return replace(node, value=node.written) if is_word else node


def read_command(key: str, node: Node) -> Iterator[tuple[str, Any, Node]]:
    """Yield the dotted key, the value and the node of each setting under `key`."""
    _, field, name = [*key.split(".", 2), "", ""][:3]
    if key == COMMAND and not isinstance(node.value, dict):
        raise node.error("should be a mapping, as in `command: {run: [python, train.py, '--seed={seed}']}`.")
    if key in (COMMAND, OPTIONS, ENV) or (name and field == "options" and _is_nested(node)):
        for child_name, child in node.mapping().items():
            yield from read_command(f"{key}.{child_name}", child)
    elif name and field == "options":
        yield key, _option(name, node), node
    elif name and field == "env":
        if "=" in name or "\0" in name or name == "CUDA_VISIBLE_DEVICES":
            raise node.error(
                "ablate chooses each run's GPUs. Set command.gpus, and export this variable to limit the whole sweep."
                if name.startswith("CUDA")
                else "this is not the name of an environment variable."
            )
        yield key, _word(node), node
    elif name or field not in CommandConfig.model_fields:
        raise node.error(unknown("key", key, [f"{COMMAND}.{each}" for each in CommandConfig.model_fields]))
    elif key in (RUN, ARGS):
        yield key, _words(key, node), node
    elif key == INPUTS:
        yield key, [_word(item) for item in node.items()], node
    elif field == "logs":
        yield key, _logs(node), node
    else:
        probe = Node({"run": Node([Node("x", node.origin)], node.origin), field: node}, node.origin)
        yield key, getattr(probe.build(CommandConfig), field), node


def _is_nested(node: Node) -> bool:
    return isinstance(node.value, dict) and bool(node.value) and not _bare_placeholders(node)


def _bare_placeholders(node: Node) -> list[str]:
    """YAML reads an unquoted {seed} as a mapping."""
    return [name for name in ("seed", "out") if node.to_python() == {name: None}]


def _word(node: Node) -> str:
    """A scalar exactly as it was written, because the program parses it."""
    if placeholders := _bare_placeholders(node):
        raise node.error(f'put the placeholder in quotes: "{{{placeholders[0]}}}".')
    if isinstance(node.value, dict | list):
        raise node.error(f"should be text, but is {node.to_python()!r:.80}. Put it in quotes.")
    if "\0" in node.written:
        raise node.error("this contains a NUL character, which no program can be given.")
    return "null" if node.value is None and node.written == "None" else node.written


def _option(name: str, node: Node) -> str:
    if "=" in name or "\0" in name:
        raise node.error("an option is written `NAME: VALUE`, and its name cannot contain =.")
    if isinstance(node.value, list):
        return f"[{','.join(_option(name, item) for item in node.value)}]"
    return _word(node)


def _words(key: str, node: Node) -> list[str]:
    words = [_word(item) for item in node.items()]
    is_one_string = not isinstance(node.value, list) and any(len(word.split()) > 1 for word in words)
    if is_one_string or (key == RUN and not words):
        raise node.error(f"{NO_SHELL}, so give a list with one word per item, as in [python, train.py, '--lr=1e-6'].")
    if operator := next((word for word in words if word in SHELL_WORDS), None):
        raise node.error(
            f"{NO_SHELL}, so {operator} would be passed to the program. Its output is saved in the run's log.txt. "
            "For a pipeline, write a script and run it with [bash, SCRIPT]."
        )
    if key == RUN and words[0].partition("=")[0].isidentifier() and "=" in words[0]:
        raise node.error(f"{NO_SHELL}, so set {words[0].partition('=')[0]} under command.env.")
    return words


def _logs(node: Node) -> str | None:
    if node.value is None:
        return None
    path = _word(node)
    if (path != OUT and not path.startswith(f"{OUT}/")) or ".." in path.split("/"):
        raise node.error(
            f'should be "{OUT}" or a path under it, as in "{OUT}/trainer_state.json". Elsewhere, runs would read each '
            "other's logs."
        )
    return path
