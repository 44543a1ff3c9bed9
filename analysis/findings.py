"""Collects a sweep's verdicts, traps and evidence in one object, from which the report is written."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ablate.analysis import evidence
from ablate.analysis.claims import CheckedClaim, check_claims
from ablate.analysis.runs import Run, load_runs
from ablate.analysis.scoreboard import Scoreboard, scoreboard
from ablate.analysis.traps import find_traps
from ablate.analysis.verdicts import Comparison, Interaction, MainEffect, decide
from ablate.records.manifest import Manifest, Trap
from ablate.records.metrics import overlong_notes


@dataclass(frozen=True)
class Findings:
    manifest: Manifest
    runs: list[Run]
    comparisons: list[Comparison]
    main_effects: list[MainEffect]
    interactions: list[Interaction]
    traps: list[Trap]
    benchmarks: list[dict[str, Any]] = field(default_factory=list)
    diagnostics: list[dict[str, Any]] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)
    scoreboard: Scoreboard | None = None
    """None unless the sweep has claims."""

    @cached_property
    def claims(self) -> list[CheckedClaim]:
        return check_claims(self.scoreboard) if self.scoreboard else []

    def summary(self) -> dict[str, Any]:
        """The content of report.json."""
        manifest = self.manifest
        list_fields = ("comparisons", "main_effects", "interactions", "traps", "claims")
        records = {name: getattr(self, name) for name in list_fields}
        return {
            **manifest.model_dump(include={"name", "question", "profile", "command", "seeds", "pilot"}),
            **manifest.criterion.model_dump(),
            **{name: [entry.model_dump() for entry in entries] for name, entries in records.items()},
            "runs": [
                {
                    "id": run.id,
                    "arm": run.variant.arm,
                    "cell": run.variant.cell,
                    "seed": run.seed,
                    "status": run.outcome.status,
                    "reason": run.outcome.reason,
                    "initial": run.initial,
                    "score": run.score,
                }
                for run in self.runs
            ],
            "benchmarks": self.benchmarks,
            "diagnostics": self.diagnostics,
            **manifest.model_dump(include={"searches", "notes"}),
        }


def conclude(manifest: Manifest, runs: list[Run]) -> Findings:
    """Compute verdicts and traps from scores and curves alone, so that it works for runs from any trainer."""
    verdicts = decide(manifest, runs)
    return Findings(manifest, runs, **vars(verdicts), traps=find_traps(manifest, runs, verdicts.comparisons))


def analyse(manifest: Manifest, out: Path) -> Findings:
    runs = load_runs(manifest, out)
    notes = [note for run in runs for note in overlong_notes(run.overlong, run.variant.config.get("data.overlong", ""))]
    manifest = manifest.model_copy(update={"notes": list(dict.fromkeys([*manifest.notes, *notes]))})
    findings = conclude(manifest, runs)
    return replace(
        findings,
        scoreboard=scoreboard(manifest, runs, findings.traps, out) if manifest.claims else None,
        benchmarks=evidence.benchmarks(runs, manifest.baseline),
        diagnostics=evidence.diagnostics(runs, out),
        samples=evidence.samples(runs, out),
    )
