"""What verl prints: lines such as `step:3 - actor/entropy:0.31 - ...`, among the output of all its other processes."""

import re
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

from ablate.errors import InputError, Origin
from ablate.trainer_logs.log import History, Keep, Log
from ablate.trainer_logs.streams import blocks

KIND = "verl's console output"
START = re.compile(r"step:(?<![\w/.]step:)(\d{1,15}) - ")
NUMBER = r"-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)"
FIELD = re.compile(rf" - ((?:(?! - )[^:\n]){{1,300}}):(?:np\.\w+\(({NUMBER})\)|({NUMBER}))(?= - | *\n)")
SECOND_HALF = re.compile(rf"^.*?(?= - [\w@.-]+/\S+:(?:np\.\w+\()?{NUMBER})", re.MULTILINE)
OTHER_START = re.compile(r"(?<![\w/])\w*step:\d+$")  # Another program's line, such as `global_step:9 - a/b:1`.
DECORATION = re.compile(r"\x1b\[[\d;]*[A-Za-z]| \[repeated \d+x across cluster\].*")
PROCESS = re.compile(r"pid=(\d+)[^()]*\)\S* $")
PLANNED_STEPS = re.compile(r"Total training steps: (\d{1,15})\b(?=.*\n)")
LOSS_AGGREGATION = re.compile(r"'loss_agg_mode': '([\w-]+)'")
MAX_INTERRUPTION = 20_000  # Characters of other output between the two halves of a line.
MAX_LAYOUTS = 1000


def read_console(path: Path, keep: Keep | None) -> Log | None:
    """None if verl did not write the file."""
    lines, planned_steps, aggregation = _Lines(History(keep)), None, None
    processes: list[str] = []
    for block in blocks(path):
        if not lines.history.rows:
            aggregation = aggregation or LOSS_AGGREGATION.search(block)  # The actor's comes before the critic's.
        if (position := block.rfind("Total training steps: ")) >= 0 and (match := PLANNED_STEPS.match(block, position)):
            planned_steps = int(match[1])
        position = 0
        while start := START.search(block, position):
            position = lines.read(block, start)
            process = PROCESS.search(block, max(0, start.start() - 60), start.start())
            if process and process[1] not in processes[-1:]:
                processes.append(process[1])
    if lines.history.last_step < 0 and planned_steps is None:
        return None
    if len(processes) > len(set(processes)) + 1 and lines.history.steps_back:
        raise InputError(
            f"the processes {' and '.join(dict.fromkeys(processes))} take turns to log steps, so this is the output "
            "of several runs. Give each run a file of its own.",
            Origin(str(path)),
        )
    settings = {"loss_agg_mode": aggregation[1]} if aggregation else {}
    return lines.history.log(path, KIND, planned_steps=planned_steps, settings=settings)


class _Lines:
    """Nearly every line has the same names as an earlier one. Such a line is only split, which is much faster."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.layouts: dict[tuple[str, ...], tuple[Sequence[str], Sequence[bool]]] = {}

    def read(self, block: str, start: re.Match[str]) -> int:
        """Add the line that begins at `start`, and return the position at which to look for the next."""
        end = block.find("\n", start.end())
        parts = block[start.end() : end].replace(" - ", ":").split(":")
        if end > 0 and len(parts) % 2 == 0 and (layout := self.layouts.get(tuple(parts[::2]))):
            names, is_kept = layout
            try:
                values = [_number(text) if text[-1:] == ")" else float(text) for text in compress(parts[1::2], is_kept)]
            except ValueError:
                pass
            else:
                self.history.add(int(start[1]), names, values)
                return end
        self._read_carefully(block, start)
        return start.end()

    def _read_carefully(self, block: str, start: re.Match[str]) -> None:
        following = START.search(block, start.end())
        end = min(following.start() if following else len(block), block.find("\n", start.end()) % len(block) + 1)
        line = DECORATION.sub("", block[start.end() - len(" - ") : end])
        rest = block[end : min(following.start() if following else len(block), end + MAX_INTERRUPTION)]
        halves = [
            DECORATION.sub("", rest[half.end() :].partition("\n")[0])
            for half in SECOND_HALF.finditer(rest)
            if not OTHER_START.search(half[0])
        ]
        # Where a line was interrupted, the value before the break may have lost digits, so it is left out.
        pieces = [line.rstrip("\n"), *halves[:-1], halves[-1] + "\n" * rest.endswith("\n")] if halves else [line]
        fields = [field for piece in pieces for field in FIELD.findall(piece)]
        if not any("/" in name for name, *_ in fields):  # Other programs print `step:1 - loss:2` too.
            return
        names = tuple(name for name, *_ in fields)
        is_kept = list(map(self.history.keep, names))
        kept_names = list(compress(names, is_kept))
        values = [float(numpy or plain) for _, numpy, plain in compress(fields, is_kept)]
        self.history.add(int(start[1]), kept_names, values)
        if halves or len(fields) != line.count(" - "):
            self.history.damaged_lines += 1
        elif len(self.layouts) < MAX_LAYOUTS:
            self.layouts[names] = kept_names, is_kept


def _number(text: str) -> float:
    """From NumPy's `np.float64(0.5)`."""
    return float(text.partition("(")[2][:-1])
