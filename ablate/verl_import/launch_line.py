"""Splits a pasted command into what starts Python, the module that Python runs, and Hydra's arguments."""

import ast
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ablate.errors import InputError

MAIN_MODULE = "verl.trainer.main_ppo"
PYTHON = re.compile(r"([^=]*/)?python[\d.]*")
VARIABLE = re.compile(r"([A-Z_][A-Z\d_]*)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class LaunchLine:
    hydra_words: list[str]
    program: list[str] = field(default_factory=lambda: ["python3", "-m", MAIN_MODULE])
    """The words before Hydra's, such as `uv run python3 -m MODULE`, without variables or `ray job submit`."""
    variables: dict[str, str] = field(default_factory=dict)
    ray_options: list[str] | None = None
    """The options of `ray job submit`, if the command uses it."""

    @property
    def module(self) -> str:
        return self.program[-1].removesuffix(".py").replace("/", ".").lstrip(".")

    def module_file(self) -> Path | None:
        """Searches without importing, because that would run the user's code and load torch."""
        name = self.program[-1] if self.program[-1].endswith(".py") else self.module.replace(".", "/") + ".py"
        files = (Path(folder, name) for folder in (self.working_folder(), *sys.path))
        return next(filter(os.path.isfile, files), None)

    def working_folder(self) -> str:
        words = [part for word in self.ray_options or () for part in word.split("=", 1)]
        return words[words.index("--working-dir") + 1] if "--working-dir" in words[:-1] else "."


def split_launch_line(arguments: Sequence[str]) -> LaunchLine:
    words = [word for word in arguments if word.strip() not in ("", "\\", "--")]
    if words and words[-1].endswith(".sh") and not any("=" in word for word in words):
        raise InputError(
            f"{words[-1]} is a shell script. In a copy of it, put `ablate import-verl --save sweep.yaml` in front of "
            "the command that starts verl, and run the copy."
        )
    python = next((index for index, word in enumerate(words) if _is_python(word, words[index + 1 :])), None)
    if python is None:
        return LaunchLine(words)
    target = next((index for index in range(python + 1, len(words)) if not words[index].startswith("-")), None)
    if target is None or not (words[target - 1] == "-m" or words[target].endswith(".py")):
        raise InputError(f"Python must be given a module or a file, as in `python3 -m {MAIN_MODULE}`.")
    launcher = [word for word in words[:python] if word != "env"] if words[0] == "env" else words[:python]
    variables = {match[1]: match[2] for match in map(VARIABLE.fullmatch, launcher) if match}
    launcher, ray_options = [word for word in launcher if not VARIABLE.fullmatch(word)], None
    if any(launcher[start : start + 2] == ["job", "submit"] for start in range(len(launcher))):
        launcher, ray_options = [], launcher[launcher.index("submit") + 1 :]
    return LaunchLine(words[target + 1 :], [*launcher, *words[python : target + 1]], variables, ray_options)


def _is_python(word: str, following: list[str]) -> bool:
    """In `uv run --python python3.12 python3 -m ...`, only the second one is the program."""
    return bool(PYTHON.fullmatch(word)) and not any(map(PYTHON.fullmatch, following))


def default_config(module_file: Path) -> tuple[Path, str] | None:
    """The folder and the name of the config that the module's `@hydra.main(...)` reads."""
    try:
        tree = ast.parse(module_file.read_bytes())
    except (SyntaxError, ValueError):
        return None
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "hydra.main":
            options = {each.arg: each.value.value for each in call.keywords if isinstance(each.value, ast.Constant)}
            if isinstance(folder := options.get("config_path"), str) and (name := options.get("config_name")):
                return module_file.parent / folder, str(name)
    return None
