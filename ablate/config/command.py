"""The configuration of a run that is the user's own program."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ablate.config.types import Few
from ablate.values import Value

SEED, OUT = "{seed}", "{out}"


class CommandConfig(Value):
    run: Annotated[list[str], Field(min_length=1, description="The program and its arguments, one word per item.")]
    args: list[str] = Field(default=[], description="More arguments. An arm's are added to those of `base`.")
    options: dict[str, str] = Field(default={}, description="Arguments that are passed as NAME=VALUE.")
    env: dict[str, str] = Field(default={}, description="Environment variables for the program.")
    logs: str | None = Field(default=None, description="The log, under {out}. Defaults to what the program prints.")
    inputs: list[str] = Field(default=[], description="Files and folders whose contents are part of the run id.")
    gpus: Annotated[int | None, Field(ge=0, le=1024, description="GPUs per run. Defaults to all of them.")] = None
    cpus: Annotated[Few, Field(description="Cores to reserve per run.")] = 1
    resume: bool = Field(default=False, description="Keep {out} between attempts, for a program that resumes.")

    def words(self) -> list[str]:
        return [*self.run, *self.args, *(f"{name}={value}" for name, value in sorted(self.options.items()))]

    def flat(self) -> dict[str, Any]:
        """The settings by dotted key, as a plan shows them."""
        settings = {
            "run": shlex.join(self.run),
            "args": shlex.join(self.args) or None,
            **{f"options.{name}": value for name, value in sorted(self.options.items())},
            **{f"env.{name}": value for name, value in sorted(self.env.items())},
            "inputs": shlex.join(self.inputs) or None,
            **self.model_dump(include={"logs", "gpus", "cpus", "resume"}),
        }
        return {f"command.{key}": value for key, value in settings.items()}


def filled(text: str, seed: int, out: Path) -> str:
    """Replace the two placeholders. Other braces stay, because JSON and Hydra use them."""
    return re.sub(r"\{seed\}|\{out\}", lambda match: str(seed if match[0] == SEED else out), text)
