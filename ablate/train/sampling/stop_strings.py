"""Finds the strings of `rollout.stop` in a response's ids, by one rule for every sampler."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class StopStrings:
    """A response ends with the token that completes one of the strings."""

    strings: tuple[str, ...]
    decode: Callable[[Sequence[int]], str]

    @property
    def window(self) -> int:
        """The most tokens that a string can span, plus one whose leading space decoding may drop."""
        return 1 + max(len(string.encode()) for string in self.strings)

    def are_in(self, ids: Sequence[int]) -> bool:
        text = self.decode(ids)
        return any(string in text for string in self.strings)

    def end(self, ids: Sequence[int]) -> int | None:
        """The length at which a response with these ids stops, or None if it does not."""
        if not self.are_in(ids):
            return None
        return bisect_left(range(len(ids)), True, key=lambda length: self.are_in(ids[:length]))

    def trimmed(self, text: str) -> str:
        """The text without whatever the last token holds after the string."""
        return text[
            : min((text.index(string) + len(string) for string in self.strings if string in text), default=None)
        ]
