"""Prints or saves the result of `ablate import-verl`."""

from pathlib import Path
from typing import Any

from ablate.cli.output import say, say_json
from ablate.errors import InputError
from ablate.terminal import tell


def output_import(report: dict[str, Any], file: Path | None, *, as_json: bool) -> None:
    if file:
        _save(file, report["yaml"])
    if as_json:
        say_json(report)
        return
    if not file:
        say(report["yaml"].rstrip("\n"))
    saved = f"Wrote {file}. " if file else ""
    count = len(report["differences"])
    tell(f"{saved}The comments at the top list {count} differences from your verl run. Read them first.")


def _save(file: Path, text: str) -> None:
    try:
        with file.open("x", encoding="utf-8", newline="\n") as stream:
            stream.write(text)
    except FileExistsError:
        raise InputError(f"{file} already exists and was not changed. Choose another name.") from None
    except FileNotFoundError:
        raise InputError(f"the folder {file.parent} does not exist.") from None
