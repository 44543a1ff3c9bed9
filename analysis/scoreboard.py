"""The data needed to test a sweep's claims: its design and a few numbers per run. It is small enough for git."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Self

from pydantic import Field, FiniteFloat, ValidationError, model_validator

from ablate.analysis.runs import Metrics, Rules, Run, mean_of, over_steps
from ablate.analysis.verdicts import Verdicts, decide
from ablate.errors import InputError, Origin
from ablate.records import files
from ablate.records.claims import Expectation
from ablate.records.manifest import Manifest, Record, Trap, label_in
from ablate.records.metrics import EVALUATED
from ablate.records.run_folder import Outcome, RunFolder, Status
from ablate.values import explain


class Scoreboard(Record):
    sweep: Manifest
    """The sweep's manifest without the configs, and with the traps that were found in the runs."""
    scores: dict[str, list[FiniteFloat | None]]
    """For each quantity, one value per run, in the order of `sweep.runs()`."""
    unfinished: dict[str, Status] = Field(default={})
    """The status of each run that has no result, by its id."""

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        sweep, metric = self.sweep, self.sweep.criterion.metric
        quantities = [metric, *(expected.quantity(metric) for claim in sweep.claims for expected in claim.expect)]
        spare_seeds = [len(variant.seeds or sweep.seeds) - len(variant.run_ids) for variant in sweep.variants]
        if any(count < 0 or (count and not sweep.looks) for count in spare_seeds) or any(
            len(self.scores.get(name, ())) != len(sweep.runs()) for name in quantities
        ):
            raise ValueError("the sweep does not have exactly one score for each run.")
        arms = {(variant.arm, repr(variant.cell)) for variant in sweep.variants}
        for variant in sweep.variants:
            if (baseline := variant.against or sweep.baseline, repr(variant.cell)) not in arms:
                raise ValueError(
                    f"{label_in(variant.arm, variant.cell)} is compared with {baseline!r}, which is missing."
                )
        return self

    def runs(self, quantity: str) -> list[Run]:
        """Build stand-in runs whose score is this quantity."""
        criterion = self.sweep.criterion.model_copy(update={"metric": quantity})
        rules, runs = replace(Rules.of(self.sweep), shared_steps=0), []
        rules = rules if quantity == self.sweep.criterion.metric else replace(rules, spread=None)
        for (variant, seed, run_id), score in zip(self.sweep.runs(), self.scores[quantity], strict=True):
            metrics = Metrics({} if score is None else {1: {quantity: score}})
            outcome = Outcome(self.unfinished.get(run_id, "finished"))
            runs.append(Run(run_id, variant, seed, outcome, metrics, criterion, [0, 1], rules=rules))
        return runs

    def verdicts(self) -> Verdicts:
        return decide(self.sweep, self.runs(self.sweep.criterion.metric))


def scoreboard(manifest: Manifest, runs: list[Run], traps: list[Trap], out: Path) -> Scoreboard:
    metric = manifest.criterion.metric
    expectations = {expected.quantity(metric): expected for claim in manifest.claims for expected in claim.expect}
    scores = {name: [_measure(run, expected, out) for run in runs] for name, expected in expectations.items()}
    variants = [
        variant.model_copy(update={"config": {}, "differences": [], "parameters": None})
        for variant in manifest.variants
    ]
    sweep = manifest.model_copy(
        update={"variants": variants, "traps": traps, "searches": [], "tricks": {}, "screened": []}
    )
    unfinished = {run.id: run.outcome.status for run in runs if not run.ended}
    return Scoreboard(sweep=sweep, scores={metric: [run.score for run in runs]} | scores, unfinished=unfinished)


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
            raise InputError(
                f"the sweep {name} appears twice with the profile {profile}. Remove one of the lines.",
                Origin(str(path), line),
            )
    return list(boards.values())


def encoded(boards: Iterable[Scoreboard]) -> str:
    return "".join(files.encode(board.model_dump(mode="json", exclude_defaults=True)) for board in boards)


def _measure(run: Run, expected: Expectation, out: Path) -> float | None:
    metric = expected.metric or run.criterion.metric
    if not run.ended:
        return None
    if expected.clipped_words:
        return _share_of_clipped(RunFolder(out, run.id), {word.casefold() for word in expected.clipped_words})
    if expected.measure == "drawdown":
        return _drawdown(run, metric)
    if expected.measure == "mean":
        return mean_of(run.curve(metric).values()) if metric.startswith(EVALUATED) else over_steps([run], metric)
    return run.score_of(metric)


def _drawdown(run: Run, metric: str) -> float | None:
    sign = run.criterion.sign_for(metric)
    curve = [sign * value for value in run.curve(metric).values()]
    if run.collapsed:
        # A diverged run's curve may look flat, so count a fall to 0. That floor is known only for metrics in [0, 1].
        return max(curve) if curve and sign > 0 and 0 <= min(curve) <= max(curve) <= 1 else None
    return max((peak - value for peak, value in zip(accumulate(curve, max), curve, strict=True)), default=None)


def _share_of_clipped(folder: RunFolder, words: set[str]) -> float | None:
    diagnostics = folder.read("diagnostics")
    if not diagnostics or not (clipped := diagnostics["clipped"]["upper"]):
        return None
    matching = sum(count for _, text, count in clipped if text.strip().casefold() in words)
    return matching / sum(count for *_, count in clipped)
