"""Print text from users and models without letting it send control sequences to the terminal."""

import sys


def printable(text: str) -> str:
    """Replace control characters, except newlines, with visible escapes."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def tell(text: str) -> None:
    """Print a status message to stderr, keeping stdout for the command's result."""
    print(printable(text), file=sys.stderr, flush=True)
