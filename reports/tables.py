"""The report's tables."""

from typing import Any

from ablate.analysis.findings import Findings
from ablate.analysis.runs import Run, by_arm, mean_of, over_steps
from ablate.analysis.verdicts import Tested
from ablate.records.manifest import Cell, Search, cell_label, show
from ablate.reports import wording
from ablate.reports.exports import Figure, ReportTable


def tables(findings: Findings) -> dict[str, ReportTable]:
    arms = [own for cell in by_arm(findings.runs) for own in cell.values()]
    rows = {
        "effects": [
            _subject(each.cell, each.arm)
            | {"Against": each.baseline if any(own[0].variant.against for own in arms) else ""}
            | _test(each)
            | {"Seeds": Figure(f"{each.n} v {each.n_baseline}")}
            | {"Baseline": _number(each.mean_baseline), "Score": _number(each.mean)}
            for each in findings.comparisons
        ],
        "equal_tokens": [
            _subject(each.cell, each.arm)
            | {"Tokens, to the baseline's": Figure(f"{equal.ratio:.2f}"), "Compared at": Figure(f"{equal.tokens:.0f}")}
            | _interval(equal.model_dump())
            for each in findings.comparisons
            if (equal := each.equal_tokens)
        ],
        "main_effects": [
            {"Cell": cell_label(each.cell), "Factor": each.factor} | _test(each) for each in findings.main_effects
        ],
        "interactions": [
            {"Cell": cell_label(each.cell), "Effect of": each.arm, "By": f"{each.by}: {' minus '.join(each.levels)}"}
            | _test(each, "Difference")
            for each in findings.interactions
        ],
        "acted": [row for own in arms if (row := _acted(own))],
        "clipped": [_clipped(each) for each in findings.diagnostics],
        "benchmarks": [
            _subject(each["cell"], each["arm"])
            | {"Set": each["set"] or ("the mean" if any(other["set"] for other in findings.benchmarks) else "")}
            | {"Accuracy": _number(each["accuracy"]), f"pass@{each['k']}": _number(each["pass_at_k"])}
            | {"Length": Figure("" if each["length"] is None else f"{each['length']:.1f}")}
            | _interval(each)
            for each in findings.benchmarks
        ],
        "differences": [_difference(own, findings.manifest.baseline) for own in arms if own[0].variant.config],
        "unfinished": [_run(run) for run in findings.runs if run.outcome.status != "finished"],
        "runs": [_run(run) for run in findings.runs],
    }
    return {name: ReportTable.of(name, own) for name, own in rows.items()}


def trials(search: Search) -> ReportTable:
    def shown(value: Any) -> str:
        return Figure(f"{value:.3g}") if isinstance(value, float) else show(value)

    rows = [
        {"Trial": Figure(trial.number), "Score": _number(trial.score)}
        | {"Outcome": "the best" if trial.number == search.best else f"{trial.state}. {trial.reason}".rstrip(". ")}
        | {key.removeprefix("tricks."): shown(value) for key, value in trial.settings.items()}
        for trial in search.trials
    ]
    return ReportTable.of("trials", rows)


def _subject(cell: Cell, arm: str) -> dict[str, str]:
    return {"Cell": cell_label(cell), "Arm": arm}


def _number(value: float | None, *, signed: bool = False) -> Figure:
    return Figure("" if value is None else wording.number(value, signed=signed))


def _share(value: float | None) -> Figure:
    return Figure("" if value is None else f"{100 * value:.3g}%")


def _interval(found: dict[str, Any], title: str = "Effect") -> dict[str, str]:
    parts = {title: "effect", "95% from": "low", "to": "high"}
    return {heading: _number(found[key], signed=True) for heading, key in parts.items()}


def _test(each: Tested, title: str = "Effect") -> dict[str, str]:
    p_values = {"p, differs": each.p_adjusted, "p, equivalent": each.p_equivalent_adjusted}
    shown = {heading: Figure("" if p is None else wording.p_value(p)) for heading, p in p_values.items()}
    return {"Verdict": wording.label(each)} | _interval(each.model_dump(), title) | shown


def _acted(runs: list[Run]) -> dict[str, str]:
    variant = runs[0].variant
    tricks = [key.removeprefix("tricks.") for key in variant.config if key.startswith("tricks.")]
    shares = {trick: _share(over_steps(runs, f"trick/{trick}")) for trick in tricks}
    sizes = {name: over_steps(runs, f"update/{key}") for name, key in (("Gradient", "grad_norm"), ("Update", "norm"))}
    row = {
        "Each trick acted on": "\n".join(f"{trick} {share}" for trick, share in shares.items() if share),
        "Upper clip": _share(over_steps(runs, "clip/upper")),
        "Lower clip": _share(over_steps(runs, "clip/lower")),
        "Truncated": _share(over_steps(runs, "response/truncated")),
        **{f"{name} norm": Figure("" if size is None else f"{size:.3g}") for name, size in sizes.items()},
    }
    return _subject(variant.cell, variant.arm) | row if any(row.values()) else {}


def _clipped(found: dict[str, Any]) -> dict[str, str]:
    def quoted(token: dict[str, Any]) -> str:
        """So that spaces and line ends show. A token with no whole character has only its id."""
        return repr(token["token"]) if token["token"].strip("\ufffd") else f"id {token['id']}"

    row = _subject(found["cell"], found["arm"])
    for bound, tokens in found["clipped"].items():
        row[f"Most clipped, {bound} bound"] = ", ".join(f"{quoted(each)} x{each['count']}" for each in tokens) or "none"
    for name, own in found["truncated"].items():
        row[f"Repeating, {name}"] = Figure(f"{own['repeating']} of {own['count']}")
    return row


def _difference(runs: list[Run], baseline: str) -> dict[str, str]:
    variant, ended = runs[0].variant, [run for run in runs if run.ended]
    fallback = "the baseline" if variant.arm == baseline else "other seeds" if variant.seeds else "none"
    return _subject(variant.cell, variant.arm) | {
        "Difference from the arm that it is compared with": "\n".join(map(str, variant.differences)) or fallback,
        "Start": _number(mean_of(run.initial for run in ended)),
        "Score": _number(mean_of(run.score for run in ended)),
        "Diverged": Figure(f"{sum(run.collapsed for run in ended)} of {len(ended)}"),
    }


def _run(run: Run) -> dict[str, str]:
    scores = {"Start": _number(run.initial), "Score": _number(run.score)}
    seed = Figure(run.seed) if isinstance(run.seed, int) else run.seed
    ending = {"Status": run.outcome.status, "Reason": run.outcome.reason, "Id": run.id}
    return _subject(run.variant.cell, run.variant.arm) | {"Seed": seed} | scores | ending
