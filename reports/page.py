"""Write report.html and report.json, and the index of a folder's reports."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote

from ablate.analysis.curves import Axis, band
from ablate.analysis.findings import Findings
from ablate.analysis.runs import Run, by_arm
from ablate.analysis.verdicts import Comparison
from ablate.records import files
from ablate.records.manifest import INDEX_HTML, REPORT_HTML, REPORT_JSON, Criterion, cell_label, flatten, label_in, show
from ablate.reports import figures, style, tables
from ablate.reports.claims import update_claims
from ablate.reports.forest import forest
from ablate.reports.rendering import render
from ablate.reports.style import Pen, Picture

TITLES = {"eval/accuracy": "Held-out accuracy"}
DIAGNOSTICS = {
    "reward/raw": "Training reward",
    "policy/entropy": "Entropy (nats per token)",
    "clip/upper": "Fraction clipped at the upper bound",
    "response/length": "Response length (tokens)",
    "reward/raw_std": "Standard deviation of the reward",
    "update/grad_norm": "Gradient norm",
    "critic/explained_variance": "Critic's explained variance",
}
MAX_ANSWERS = 4


def write_report(findings: Findings, out: Path) -> Path:
    """The page is a single self-contained file, and the same records always produce the same bytes."""
    manifest, pens = findings.manifest, style.pens(findings.manifest)
    metric, goal = manifest.criterion.metric, manifest.criterion.goal
    curves = {axis: _curves(findings, metric, TITLES.get(metric, metric), axis, pens) for axis in get_args(Axis)}
    page = render(
        "report.html.j2",
        sweep=manifest,
        criterion=manifest.criterion,
        findings=findings,
        answers=_headline_comparisons(findings.comparisons),
        pens=pens,
        forest=forest(findings, pens),
        grid=_grid(findings.comparisons),
        curves={axis: pictures for axis, pictures in curves.items() if pictures},
        diagnostics=_diagnostics(findings, pens),
        searches=[
            (search, figures.search_history(search, label_in(search.arm, search.cell), goal), tables.trials(search))
            for search in manifest.searches
        ],
        tables=tables.tables(findings),
        statuses=Counter(run.outcome.status for run in findings.runs),
        environment=_environment(findings.runs),
    )
    folder = out / manifest.name
    folder.mkdir(parents=True, exist_ok=True)
    files.write_json(folder / REPORT_JSON, findings.summary())
    files.write_atomically(folder / REPORT_HTML, page.encode(errors="replace"))
    _write_index(out)
    update_claims(findings.scoreboard, manifest.name, out)
    return folder / REPORT_HTML


def _write_index(out: Path) -> None:
    sweeps = []
    for path in sorted(out.glob(f"*/{REPORT_JSON}")):
        with suppress(ValueError, KeyError):  # Another sweep's damaged report must not prevent this one.
            report = files.read_json(path) or {}
            comparisons = [Comparison.model_validate(entry) for entry in report["comparisons"]]
            criterion = Criterion(**{key: report[key] for key in Criterion.model_fields})
            parsed = {"criterion": criterion, "comparisons": comparisons, "answers": _headline_comparisons(comparisons)}
            sweeps.append(report | parsed | {"link": f"{quote(path.parent.name)}/{REPORT_HTML}"})
    if len(sweeps) > 1:
        files.write_atomically(out / INDEX_HTML, render("index.html.j2", sweeps=sweeps).encode(errors="replace"))


def _headline_comparisons(comparisons: list[Comparison]) -> list[Comparison]:
    """The comparisons to show first: all if there are few, or else the largest effects, `helps` and `hurts` first."""
    if len(comparisons) <= MAX_ANSWERS:
        return comparisons
    ranked = sorted(
        comparisons, key=lambda comparison: (comparison.verdict not in ("helps", "hurts"), -abs(comparison.effect or 0))
    )
    return ranked[: MAX_ANSWERS - 1]


def _grid(comparisons: list[Comparison]) -> dict[str, Any] | None:
    by_arm_and_cell = {(comparison.arm, cell_label(comparison.cell)): comparison for comparison in comparisons}
    arms, cells = (
        dict.fromkeys(arm for arm, _ in by_arm_and_cell),
        {cell: comparison.cell for (_, cell), comparison in by_arm_and_cell.items()},
    )
    return {"arms": arms, "cells": cells, "comparisons": by_arm_and_cell} if len(cells) > 1 else None


def _curves(findings: Findings, metric: str, title: str, axis: Axis, pens: dict[str, Pen]) -> dict[str, Picture]:
    cells = {}
    for arms in by_arm(findings.runs):
        if bands := {arm: arm_band for arm, runs in arms.items() if (arm_band := band(runs, metric, axis))}:
            cells[cell_label(next(iter(arms.values()))[0].variant.cell)] = bands
    return figures.curves(cells, title, axis, pens)


def _diagnostics(findings: Findings, pens: dict[str, Pen]) -> dict[str, list[Picture]]:
    """Draw the diagnostic figures, grouped by cell."""
    shares: dict[str, dict[str, list[float]]] = {}
    for entry in findings.diagnostics:
        shares.setdefault(cell_label(entry["cell"]), {})[entry["arm"]] = entry["probabilities"]
    titles = {
        name: title for name, title in (TITLES | DIAGNOSTICS).items() if name != findings.manifest.criterion.metric
    }
    pictures_by_metric = [_curves(findings, name, title, "steps", pens) for name, title in titles.items()]
    pictures_by_metric.append(figures.probabilities(shares, pens))
    cells = dict.fromkeys(cell for pictures in pictures_by_metric for cell in pictures)
    return {cell: [pictures[cell] for pictures in pictures_by_metric if cell in pictures] for cell in cells}


def _environment(runs: list[Run]) -> dict[str, list[str]]:
    seen: dict[str, set[str]] = {}
    for provenance in filter(None, (run.provenance for run in runs)):
        for key, value in flatten({part: provenance[part] for part in ("git", "versions", "hardware")}).items():
            seen.setdefault(key, set()).add(show(value))
    return {key: sorted(values) for key, values in seen.items()}
