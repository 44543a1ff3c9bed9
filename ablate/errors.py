"""The errors that users see, and helpers that build their messages."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches


@dataclass(frozen=True)
class Origin:
    """Where a value was written: a file and line, or the command line."""

    source: str
    line: int | None = None
    key: str = ""

    def __str__(self) -> str:
        place = self.source if self.line is None else f"{self.source}:{self.line}"
        return f"{place}: {self.key}" if self.key else place


class InputError(ValueError):
    """A sweep, trick, file or argument is wrong. The message names the cause and how to fix it."""

    def __init__(self, message: str, origin: Origin | None = None, *, keys: Iterable[str] = ()) -> None:
        """`keys` are the dotted config keys that caused the error, so a caller can look up where each was set."""
        super().__init__(f"{origin}: {message}" if origin else message)
        self.message = message
        self.origin = origin
        self.keys = tuple(keys)

    def at(self, origin: Origin) -> "InputError":
        """Return a copy of the error that points at the setting that caused it."""
        return InputError(str(self), origin, keys=self.keys)


class LauncherError(RuntimeError):
    """The process that starts the runs has died."""


def unknown(what: str, name: object, valid: Iterable[str]) -> str:
    """Build a message saying that `name` is unknown, and suggest the closest valid name."""
    choices = sorted(valid)
    if nearest := get_close_matches(str(name).lower(), choices, n=1, cutoff=0.6):
        return f"unknown {what} {name!r}. Did you mean {nearest[0]!r}?"
    return f"unknown {what} {name!r}. " + (f"Choose from: {', '.join(choices)}." if choices else "There are none.")
