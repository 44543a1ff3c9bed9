"""Prints the result of `ablate import-verl`."""

from ablate.cli.output import say, say_json
from ablate.terminal import tell
from ablate.verl_import import convert, rendering


def print_import(arguments: list[str], *, as_json: bool) -> None:
    conversion = convert(arguments)
    if as_json:
        say_json(rendering.as_json(conversion))
    else:
        say(rendering.as_yaml(conversion).rstrip("\n"))
        tell(f"The comments at the top list {len(conversion.differences)} differences from verl. Read them first.")
