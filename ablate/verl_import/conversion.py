"""A sweep in the making, and the account of what became of each key that the user set."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from ablate.errors import InputError, Origin
from ablate.verl_import import keys
from ablate.verl_import.command import Command, Written
from ablate.verl_import.interpolation import Resolver

MOST_SUGGESTIONS = 50  # Each is a search, and a file that is not verl's has thousands of unknown keys.
UNSET = "It is empty, left open or removed"
AT_DEFAULT = "It has verl's default"
OLD_PLACE = "verl 0.9.1's main_ppo ignores these older keys. They are read here as earlier releases read them."


@dataclass(frozen=True)
class ConvertedSetting:
    value: Any
    sources: tuple[str, ...]
    """The verl keys that decide it. There are none where it stands in for something of verl's."""


@dataclass
class Fate:
    became: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    no_effect: str = ""

    @property
    def kind(self) -> str:
        """Empty until something has accounted for the key."""
        return "translated" if self.became else "different" if self.differences else self.no_effect and "no_effect"


class Conversion:
    """A reader that meets a wrong value records it and returns the default, so that one pass finds every fault."""

    def __init__(self, command: Command) -> None:
        self.settings: dict[str, ConvertedSetting] = {}
        self.tricks: dict[str, ConvertedSetting] = {}
        self.differences: dict[str, list[str]] = {}
        """Each one, with the user's keys that it concerns."""
        self.fates = {entry: Fate() for entry in command.written}
        self.refusals = {str(error): error for error in command.faults}
        self._refused: set[Written] = set()
        self._entries: dict[str, Written] = {}
        values = {key: entry.value for key, entry in command.current.items() if not entry.is_deleted}
        self._resolver = Resolver(keys.REFERABLE | values)
        for entry in command.current.values():
            try:
                entry.value = None if entry.is_deleted else self._resolver.value(entry.key)
            except InputError as error:
                entry.fault = error.message
        # Present places come first, so that an older one finds them.
        for entry in sorted(command.written, key=lambda each: keys.present_place(each.key) != each.key):
            self._admit(entry, is_current=command.current.get(entry.key) is entry)

    def _admit(self, entry: Written, *, is_current: bool) -> None:
        fate, rule, key = self.fates[entry], keys.rule_for(entry.key), keys.present_place(entry.key)
        is_section = not rule and keys.is_section(key)
        is_unknown = not rule and not is_section
        if not is_current and entry.value not in ("???", {}):
            fate.no_effect = "A later setting replaces it"
        elif is_unknown and entry.key in self._resolver.referrers:
            fate.became.append(f"the value of {self._resolver.referrers[entry.key]}")
        elif is_unknown and not (entry.is_deleted and self._was_set_before(entry)):
            self._refuse(entry, "unknown key." + (_suggestion(key) if len(self.refusals) < MOST_SUGGESTIONS else ""))
        elif not is_current:
            fate.no_effect = UNSET
        elif key in keys.OPTIONAL_SECTIONS and entry.value is None and not entry.fault:
            fate.no_effect = "It belongs to a feature that is off"
        elif is_section and not (entry.value is None and keys.rule_for(f"{key}.*") and not entry.fault):
            self._refuse(entry, "this is a section. Set the keys in it.")
        elif entry.is_deleted and key in keys.TRANSLATED:
            self._refuse(entry, "without this key verl may fail, or fall back on another default. Give its value.")
        elif entry.is_deleted or is_section or (key != entry.key and entry.value is None):
            fate.no_effect = UNSET
        elif not (rival := self._entries.get(key)):
            self._entries[key] = entry
        elif entry.value in (rival.value, keys.DEFAULTS.get(key)):
            fate.no_effect = f"{rival.key} decides"
        elif rival.value == keys.DEFAULTS.get(key):
            self._entries[key], self.fates[rival].no_effect = entry, f"{entry.key} decides"
        else:
            self._refuse(entry, f"this is an older name of {rival.key}, which has another value. Keep one.")

    def _was_set_before(self, entry: Written) -> bool:
        return any(f"{each.key}.".startswith(f"{entry.key}.") for each in self.fates if not each.is_deleted)

    def value(self, key: str) -> Any:
        if (entry := self._entries.get(key)) and not entry.fault:
            return entry.value
        if entry:
            self._refuse(entry, entry.fault)
        return self._default(key)

    def _default(self, key: str) -> Any:
        default = keys.DEFAULTS.get(key)
        return self.value(default[2:-1]) if str(default).startswith("${") and default else default

    def _checked(self, key: str, is_right: bool, wanted: str) -> Any:
        if is_right:
            return self.value(key)
        self.refuse(key, f"should be {wanted}, but is {self.value(key)!r:.80}.")
        return keys.DEFAULTS.get(key)

    def flag(self, key: str) -> bool:
        return bool(self._checked(key, isinstance(self.value(key), bool | None), "true or false"))

    def number(self, key: str) -> float:
        value = self.value(key)
        found = self._checked(key, type(value) in (int, float) and math.isfinite(value), "a finite number")
        return found if isinstance(found, int | float) else 1

    def whole(self, key: str, least: int = 1) -> int:
        value = self.value(key)
        found = self._checked(key, type(value) is int and value >= least, f"a whole number of at least {least}")
        return found if isinstance(found, int) else 1

    def limit(self, key: str) -> int | None:
        """A count that null, 0 and -1 turn off."""
        return None if self.value(key) is None else max(0, self.whole(key, least=-1)) or None

    def text(self, key: str) -> str:
        value = self.value(key)
        return str(self._checked(key, isinstance(value, str) and value != "" and "\0" not in value, "text"))

    def choice(self, key: str, choices: Collection[str]) -> str:
        if isinstance(value := self.value(key), str) and value in choices:
            return value
        self.refuse(key, f"{value!r:.80} is not supported. These are: {', '.join(choices)}.")
        return str(keys.DEFAULTS[key] or next(iter(choices)))

    def is_set(self, key: str) -> bool:
        return key in self._entries

    def is_changed(self, key: str) -> bool:
        return self.is_set(key) and self.value(key) != self._default(key)

    def under(self, prefix: str) -> list[str]:
        return [key for key in self._entries if key.startswith(prefix)]

    def is_default(self, setting: ConvertedSetting) -> bool:
        return bool(setting.sources) and not any(map(self.is_set, setting.sources))

    def origin(self, *sources: str) -> Origin:
        changed = [key for key in sources if self.is_changed(key)] or [key for key in sources if self.is_set(key)]
        return self._entries[changed[0]].origin if changed else Origin("verl's default", key="".join(sources[:1]))

    def set(self, name: str, value: Any, *sources: str) -> None:
        self.settings[name] = ConvertedSetting(value, sources)
        self.became(name, *sources)

    def trick(self, name: str, *sources: str, **parameters: Any) -> None:
        self.tricks[name] = ConvertedSetting(parameters, sources)
        self.became(f"tricks.{name}", *sources)

    def became(self, outcome: str, *sources: str) -> None:
        for key in filter(self.is_set, sources):
            self.fates[self._entries[key]].became.append(outcome)
            if self._entries[key].key != key and self.is_changed(key):
                self.differs(OLD_PLACE, key)

    def differs(self, difference: str, *sources: str) -> None:
        concerned = self.differences.setdefault(difference, [])
        for entry in (self._entries[key] for key in filter(self.is_set, sources)):
            if entry.key not in concerned:
                concerned.append(entry.key)
                self.fates[entry].differences.append(difference)

    def no_effect(self, reason: str, *sources: str) -> None:
        """For those of these keys that nothing else accounts for. The first reason stands."""
        for fate in (self.fates[self._entries[key]] for key in filter(self.is_set, sources)):
            fate.no_effect = fate.no_effect or reason

    def refuse(self, key: str, reason: str) -> None:
        if key in self._entries:
            self._refuse(self._entries[key], reason)
        else:
            self.fail(InputError(reason, self.origin(key)))

    def _refuse(self, entry: Written, reason: str) -> None:
        if entry not in self._refused:
            self._refused.add(entry)
            self.fail(InputError(reason, entry.origin))

    def fail(self, error: InputError) -> None:
        self.refusals[str(error)] = error

    def settle_the_rest(self) -> None:
        """The keys that no translation took. One that could matter is refused, so that none is dropped."""
        for key, entry in self._entries.items():
            if self.fates[entry].kind or not (rule := keys.rule_for(key)):
                continue
            if rule.kind == "no_effect":
                self.no_effect(rule.reason, key)
            elif not self.is_changed(key):
                self.no_effect(AT_DEFAULT, key)
            elif rule.kind == "different":
                self.differs(rule.reason, key)
            else:
                self.refuse(key, f"{rule.reason or 'this cannot be translated beside the other settings'}.")

    def raise_refusals(self) -> None:
        if not self.refusals:
            return
        places = {text: error.origin or Origin("") for text, error in self.refusals.items()}
        ordered = sorted(places, key=lambda text: (places[text].line is None, places[text].line or 0))
        lines = "".join("\n  " + text.replace("\n", "\\n") for text in ordered)
        raise InputError(f"this verl config cannot be imported:{lines}")


def _suggestion(key: str) -> str:
    names = [name for name in (*keys.RULES, *keys.MOVED) if "*" not in name]
    namesakes = [name for name in names if name.endswith(f".{key}")]
    nearest = get_close_matches(key, namesakes or names, 1, 0 if namesakes else 0.6)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
