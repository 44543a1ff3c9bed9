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
    from ablate.analysis.verdicts import Effect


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
    from ablate.reports.answers import answers, headlines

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
    if notes := notes + wording.main_effects_and_interactions(findings):
        say("\n".join(notes) + "\n")
    all_answers = answers(findings)
    for answer in headlines(all_answers):
        heading = f"{cell_label(answer.effect.cell)}: " * bool(answer.effect.cell) + answer.sentence
        say("\n  ".join(filter(None, (heading, answer.reasons, answer.caveats, answer.limits))) + "\n")
    if findings.effects:
        interval = "interval" if manifest.looks else "95% interval"
        say_table(
            ("cell", "factor" if manifest.fractional else "arm", "seeds", "effect", interval, "note", "verdict"),
            (
                (
                    cell_label(effect.cell),
                    change.name,
                    f"{effect.n} vs {effect.n_baseline}",
                    wording.number(effect.effect, signed=True),
                    wording.interval(effect) + f" ({wording.confidence(effect)})" * bool(manifest.looks),
                    _note(effect),
                    wording.label(effect),
                )
                for change, effect in zip(findings.changes, findings.effects, strict=True)
            ),
        )
        say()
    if findings.confirmation:
        say(f"This sweep would confirm the chosen recipe on fresh seeds:\n\n{findings.confirmation}")
    say(f"Report: {out / manifest.name / REPORT_HTML}")


def _note(effect: Effect) -> str:
    notes = {
        "barely acted": effect.barely_acted,
        f"{effect.direction}, by less than the margin": effect.verdict == "equivalent" and effect.direction,
        "gains less than the margin": effect.verdict == "inconclusive" and effect.gain_below_margin,
        f"assuming {effect.assumption}": effect.assumption,
    }
    return "; ".join(note for note, applies in notes.items() if applies)
