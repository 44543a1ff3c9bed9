"""The problems of one source, without repeats."""

import hashlib
import os
import re
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from random import Random

import numpy as np

from ablate.config.sources import Source
from ablate.errors import InputError, Origin
from ablate.seeds import derive_seed
from ablate.tables import read_table
from ablate.tables.table import Table, clean
from ablate.tasks import arithmetic, columns, puzzle, row_cache, tiers
from ablate.tasks.problem import Split
from ablate.tasks.problems import Problems

GENERATORS = {"puzzle": puzzle, "arithmetic": arithmetic}
DRAWS = 20_000
MOST_SETS = 100


@dataclass(frozen=True)
class LoadedSource:
    sets: dict[str, Problems]
    """By name. There is one, unless the source is divided `by` a column."""
    notes: tuple[str, ...] = ()
    tables: tuple[Table, ...] = ()
    answer: str | None = None

    def digest_of_rows(self) -> str:
        """Of every column, since a user's function may read any, and of which rows and which answer it gets."""
        rows = b"".join(each.facts["row"].tobytes() for each in self.sets.values())
        return hashlib.sha256(repr([self.answer, *(table.digest for table in self.tables)]).encode() + rows).hexdigest()


def read_source(source: Source, use: Split, *, graded: bool) -> LoadedSource:
    if source.task:
        return LoadedSource({name_of(source): _generate(source.task, source.size, use)})
    if source.by and use != "eval":
        raise InputError("`by` divides data.eval into sets. To use some of these rows, set `where`.")
    return _read(source.model_dump_json(), use, graded, tuple(map(_stamp, source.paths)))


def name_of(source: Source) -> str:
    if source.task:
        return source.name or f"{source.task}{source.size or ''}"
    stems = [Path(path).stem for path in source.paths] or [str(source.hub).rpartition("/")[2]]
    return source.name or _as_name(re.sub(r"[-_\d]*(of[-_\d]*)?$", "", stems[0]) if len(stems) > 1 else stems[0])


@lru_cache(maxsize=32)
def _read(settings: str, use: Split, graded: bool, stamps: tuple[object, ...]) -> LoadedSource:
    """A worker that is forked from a process that has read the source gets it for nothing, unless a file changed."""
    source = Source.model_validate_json(settings)
    name, tables = name_of(source), _tables(source, use)
    parts = []
    for index, table in enumerate(tables):
        reader = columns.Reader(table, source.question, source.answer, graded=graded)
        check = partial(reader.facts, tiers.wanted_rows(table, source.where))
        # Nothing shows whether a data set on the hub has changed since another process read it.
        facts = check() if source.hub else row_cache.remembered((settings, use, graded, stamps, index), check)
        parts.append(Problems(reader.problem, facts))
    rows, pairs = Problems.joined(parts), list(zip(tables, parts, strict=True))
    if not rows:
        raise InputError(f"no row of {name} is as `where` asks.")
    difficulty = None
    if source.pick != "random":
        difficulty = np.concatenate([tiers.numbers(t, source.difficulty, own.facts["row"]) for t, own in pairs])
    labels = np.concatenate([_labels(table, source, own) for table, own in pairs]) if source.by else None
    sets, notes = {}, []
    for label in [name] if labels is None else _distinct_labels(labels):
        members = np.arange(len(rows)) if labels is None else np.flatnonzero(labels == label)
        own = rows if labels is None else rows.take(members)
        firsts = own.firsts("system")
        if len(firsts) < len(own):
            notes.append(f"{label}: removed {len(own) - len(firsts)} of {len(own)} rows as repeated questions.")
            if others := len(own.firsts("system", "answer")) - len(firsts):
                notes.append(f"{label}: {others} of those had another answer than the first, which is the one kept.")
        sets[label] = own.take(firsts)
        if source.count or source.max_yes_no is not None:
            sets[label] = tiers.tier(sets[label], None if difficulty is None else difficulty[members][firsts], source)
            notes.append(f"{label}: chose {len(sets[label])} of {len(firsts)} problems.")
    return LoadedSource(sets, tuple(notes), tuple(tables), source.answer)


def _tables(source: Source, use: Split) -> list[Table]:
    tables: list[Table] = []
    for path in source.paths or [str(source.hub)]:
        if source.hub or os.path.isdir(path):
            from ablate.tasks.hub import read_data_set

            tables.append(read_data_set(path, source, use))
        elif option := next((key for key in ("subset", "split", "files") if getattr(source, key)), None):
            raise InputError(f"`{option}` is for a Hugging Face data set, and {path} is a file.")
        else:
            tables.append(read_table(Path(path), [*columns.HEADINGS, source.question or "", source.answer or ""]))
        if not len(tables[-1]):
            raise InputError("there are no rows in it.", Origin(path))
    return tables


def _labels(table: Table, source: Source, own: Problems) -> list[str]:
    values = list(table.values(columns.named(table, str(source.by))))
    prefix = f"{source.name}_" if source.name else ""
    return [prefix + _as_name(clean(values[row])) for row in own.facts["row"]]


def _distinct_labels(labels: "np.ndarray[tuple[int], np.dtype[np.str_]]") -> list[str]:
    if len(distinct := list(dict.fromkeys(labels.tolist()))) > MOST_SETS:
        raise InputError(f"`by` would make {len(distinct)} sets, and the limit is {MOST_SETS}.")
    return distinct


def _as_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)[:100] or "data"


def _stamp(path: str) -> object:
    files = sorted(Path(path).rglob("*")) if os.path.isdir(path) else [Path(path)]
    return tuple((file.stat().st_ctime_ns, file.stat().st_size) for file in files if os.path.isfile(file))


@cache
def _generate(task: str, size: int | None, use: Split) -> Problems:
    drawn = _draw(task, size)
    return drawn.take(np.array([problem.split == use for problem in drawn]))


@cache
def _draw(task: str, size: int | None) -> Problems:
    generator = GENERATORS[task]
    size = size or generator.DEFAULT_SIZE
    if size not in generator.SIZES:
        raise InputError(f"the size of {task} must be from {generator.SIZES[0]} to {generator.SIZES[-1]}, not {size}.")
    rng = Random(derive_seed(task, size))
    return Problems.of(list(dict.fromkeys(generator.draw(rng, size) for _ in range(DRAWS))))
