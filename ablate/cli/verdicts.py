"""What `ablate run` and `ablate report` print."""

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
            _print_one(findings, out)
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


def _print_one(findings: Findings, out: Path) -> None:
    from ablate.reports import wording

    manifest = findings.manifest
    statuses = Counter(run.outcome.status for run in findings.runs)
    say(f"\n{manifest.question or manifest.name}")
    margin = f", margin {manifest.criterion.margin}" if manifest.criterion.margin else ""
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
    say(f"{manifest.criterion.metric} against {manifest.against()}{margin}. Runs: {counts}.\n")
    notes = [*manifest.notes, *(f"Trap in {trap}" for trap in findings.traps)]
    for search in manifest.searches:
        settings = " ".join(f"{key}={show(value)}" for key, value in search.trials[search.best].settings.items())
        notes.append(f"{label_in(search.arm, search.cell)} has the settings of trial {search.best}: {settings}")
    for each in findings.comparisons:
        if caveats := wording.caveats(each, manifest.criterion):
            notes.append(f"{label_in(each.arm, each.cell)}. {' '.join(caveats)}")
    if notes := notes + wording.further(findings):
        say("\n".join(notes) + "\n")
    if findings.comparisons:
        say_table(
            ("cell", "arm", "seeds", "effect", "95% interval", "verdict"),
            (
                (
                    cell_label(each.cell),
                    each.arm,
                    f"{each.n} v {each.n_baseline}",
                    wording.number(each.effect, signed=True),
                    wording.interval(each),
                    wording.label(each),
                )
                for each in findings.comparisons
            ),
        )
        say()
    say(f"Report: {out / manifest.name / REPORT_HTML}")
