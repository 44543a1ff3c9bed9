"""Prints the results of `ablate run` and `ablate report`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from ablate.cli.output import say, say_json, say_table
from ablate.records.files import FORMAT_VERSION
from ablate.records.manifest import CLAIMS_HTML, INDEX_HTML, REPORT_HTML, cell_label, label_in, show

if TYPE_CHECKING:
    from ablate.analysis.claims import CheckedClaim
    from ablate.analysis.findings import Findings


def print_verdicts(sweeps: list[Findings], out: Path, *, as_json: bool) -> None:
    if not as_json:
        for findings in sweeps:
            _print_sweep(findings, out)
        if len(sweeps) > 1:
            say(f"Index: {out / INDEX_HTML}")
        if claims := [claim for findings in sweeps for claim in findings.claims]:
            print_claims(claims, out / CLAIMS_HTML)
    elif len(sweeps) == 1:
        say_json(sweeps[0].summary())
    else:
        say_json({"sweeps": [{"format_version": FORMAT_VERSION, **findings.summary()} for findings in sweeps]})


def print_claims(claims: list[CheckedClaim], page: Path) -> None:
    from ablate.reports.claims import overview

    table = overview(claims)
    say()
    say_table([heading.lower() for heading in table.headings], table.rows)
    say(f"\nClaims: {page}")


def _print_sweep(findings: Findings, out: Path) -> None:
    from ablate.reports import wording

    manifest = findings.manifest
    statuses = Counter(run.outcome.status for run in findings.runs)
    say(f"\n{manifest.question or manifest.name}")
    margin = f", margin {manifest.criterion.margin}" if manifest.criterion.margin else ""
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
    say(f"Effect on {manifest.criterion.metric}, compared with {manifest.against()}{margin}. Runs: {counts}.\n")
    notes = [*manifest.notes, *(f"Trap in {trap}" for trap in findings.traps)]
    for search in manifest.searches:
        settings = " ".join(f"{key}={show(value)}" for key, value in search.trials[search.best].settings.items())
        notes.append(
            f"{label_in(search.arm, search.cell)} uses the settings of the best trial ({search.best}): {settings}"
        )
    for comparison in findings.comparisons:
        if caveats := wording.caveats(comparison, manifest.criterion):
            notes.append(f"{label_in(comparison.arm, comparison.cell)}: {' '.join(caveats)}")
    if notes := notes + wording.main_effects_and_interactions(findings):
        say("\n".join(notes) + "\n")
    if findings.comparisons:
        say_table(
            ("cell", "arm", "seeds", "effect", "95% interval", "verdict"),
            (
                (
                    cell_label(comparison.cell),
                    comparison.arm,
                    f"{comparison.n} vs {comparison.n_baseline}",
                    wording.number(comparison.effect, signed=True),
                    wording.interval(comparison),
                    wording.label(comparison),
                )
                for comparison in findings.comparisons
            ),
        )
        say()
    say(f"Report: {out / manifest.name / REPORT_HTML}")
