"""All that a sweep's claims rest on, small enough to keep in git: its design, and a few numbers for each run."""

from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Self

from pydantic import FiniteFloat, ValidationError, model_validator

from ablate.analysis.runs import EVALUATED, Metrics, Run, mean_of, over_steps
from ablate.errors import InputError, Origin
from ablate.records import files
from ablate.records.claims import Expectation
from ablate.records.manifest import Manifest, Record, Trap, label_in
from ablate.records.run_folder import Outcome, RunFolder
from ablate.values import explain


class Scoreboard(Record):
    sweep: Manifest
    """Without configs, and with the traps that the runs set off."""
    scores: dict[str, list[FiniteFloat | None]]
    """By quantity, in the order of `sweep.runs()`."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        sweep, metric = self.sweep, self.sweep.criterion.metric
        wanted = [metric, *(each.quantity(metric) for claim in sweep.claims for each in claim.expect)]
        counts = {len(each) for variant in sweep.variants for each in (variant.run_ids, variant.seeds or sweep.seeds)}
        if counts != {len(sweep.seeds)} or any(len(self.scores.get(name, ())) != len(sweep.runs()) for name in wanted):
            raise ValueError("it does not have one score for each run.")
        arms = {(each.arm, repr(each.cell)) for each in sweep.variants}
        for each in sweep.variants:
            if (other := each.against or sweep.baseline, repr(each.cell)) not in arms:
                raise ValueError(f"{label_in(each.arm, each.cell)} is compared with {other!r}, which is not there.")
        return self

    def runs(self, quantity: str) -> list[Run]:
        """Whose score is this quantity."""
        criterion = self.sweep.criterion.model_copy(update={"metric": quantity})
        runs = []
        for (variant, seed, run_id), score in zip(self.sweep.runs(), self.scores[quantity], strict=True):
            metrics = Metrics({} if score is None else {1: {quantity: score}})
            facts = Outcome("finished"), metrics, criterion, [0, 1], None, self.sweep.widening
            runs.append(Run(run_id, variant, seed, *facts))
        return runs


def scoreboard(manifest: Manifest, runs: list[Run], traps: list[Trap], out: Path) -> Scoreboard:
    metric = manifest.criterion.metric
    asked = {each.quantity(metric): each for claim in manifest.claims for each in claim.expect}
    scores = {name: [_measured(run, each, out) for run in runs] for name, each in asked.items()}
    variants = [each.model_copy(update={"config": {}, "differences": []}) for each in manifest.variants]
    sweep = manifest.model_copy(update={"variants": variants, "traps": traps, "searches": []})
    return Scoreboard(sweep=sweep, scores={metric: [run.score for run in runs]} | scores)


def read_scoreboards(path: Path) -> list[Scoreboard]:
    boards: dict[tuple[str, str], Scoreboard] = {}
    for line, content in files.read_written_lines(path):
        try:
            board = Scoreboard.model_validate(content)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"])) or "the line"
            raise InputError(f"{field}: {explain(error)}", Origin(str(path), line)) from None
        name, profile = board.sweep.name, board.sweep.profile
        if boards.setdefault((name, profile), board) is not board:
            raise InputError(f"the sweep {name} is here twice under {profile}. Keep one.", Origin(str(path), line))
    return list(boards.values())


def encoded(boards: Iterable[Scoreboard]) -> str:
    return "".join(files.encode(board.model_dump(mode="json", exclude_defaults=True)) for board in boards)


def _measured(run: Run, asked: Expectation, out: Path) -> float | None:
    metric = asked.metric or run.criterion.metric
    if not run.ended:
        return None
    if asked.clipped_words:
        return _share_of_clipped(RunFolder(out, run.id), {word.casefold() for word in asked.clipped_words})
    if asked.measure == "drawdown":
        return _drawdown(run, metric)
    if asked.measure == "mean":
        return mean_of(run.curve(metric).values()) if metric.startswith(EVALUATED) else over_steps([run], metric)
    return run.score_of(metric)


def _drawdown(run: Run, metric: str) -> float | None:
    sign = -1 if metric == run.criterion.metric and run.criterion.goal == "min" else 1
    curve = [sign * value for value in run.curve(metric).values()]
    if run.collapsed:  # Its curve may be flat, and yet nothing is less steady. Only a share has a known floor.
        return max(curve) if curve and sign > 0 and 0 <= min(curve) <= max(curve) <= 1 else None
    return max((peak - value for peak, value in zip(accumulate(curve, max), curve, strict=True)), default=None)


def _share_of_clipped(folder: RunFolder, words: set[str]) -> float | None:
    found = folder.read("diagnostics")
    counts = (
        [(text.strip().casefold() in words, count) for _, text, count in found["clipped"]["upper"]] if found else []
    )
    return sum(count for is_one, count in counts if is_one) / sum(count for _, count in counts) if counts else None
