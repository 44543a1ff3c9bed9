"""Writes claims.html: the claims of all the sweeps in a folder, and a guide built from their verdicts."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from ablate.analysis.agreement import Agreement, agreements
from ablate.analysis.claims import Check, CheckedClaim, Effect, check_claims, contrast_label
from ablate.analysis.scoreboard import Scoreboard, encoded, read_scoreboards
from ablate.analysis.verdicts import Comparison
from ablate.errors import InputError
from ablate.records import files
from ablate.records.manifest import CLAIMS_HTML, REPORT_HTML, SCORES, Manifest, Trap, cell_label
from ablate.reports import wording
from ablate.reports.claims_figure import claims_figures
from ablate.reports.exports import NumberText, ReportTable
from ablate.reports.rendering import render
from ablate.terminal import tell

ADVICE = {"helps": "Use it", "hurts": "Avoid it", "equivalent": "Too small to matter"}


def update_claims(board: Scoreboard | None, name: str, out: Path) -> None:
    """Save this sweep's scores, and rewrite the claims page for all the sweeps in the folder that have claims."""
    scores_path = out / name / SCORES
    changes_the_page = bool(board and board.sweep.claims) or _has_claims(scores_path)
    if board:
        files.write_atomically(scores_path, encoded([board]))
    else:
        scores_path.unlink(missing_ok=True)
    if not changes_the_page:
        return
    boards = []
    for path in sorted(out.glob(f"*/{SCORES}")):
        try:
            boards += [each for each in read_scoreboards(path) if each.sweep.claims]
        except InputError as error:  # Another sweep's damaged file must not prevent this sweep's report.
            tell(f"A sweep is left out of the claims page: {error}")
    files.write_atomically(out / SCORES, encoded(boards))
    write_claims(boards, out)


def _has_claims(scores_path: Path) -> bool:
    with suppress(InputError):
        return scores_path.exists() and any(board.sweep.claims for board in read_scoreboards(scores_path))
    return False


def write_claims(boards: list[Scoreboard], folder: Path) -> Path:
    claims = [claim for board in boards for claim in check_claims(board)]
    reports = [board.sweep.name for board in boards if (folder / board.sweep.name / REPORT_HTML).exists()]
    page = render(
        "claims.html.j2",
        sweep={"name": "claims"},
        pens={},
        overview=overview(claims),
        figures=claims_figures(claims, [board.sweep.criterion.metric for board in boards]),
        agreement=agreement_table(agreements(boards)),
        comparisons=comparisons(boards),
        claims=[(claim, details(claim)) for claim in claims],
        commands={(board.sweep.name, board.sweep.profile): board.sweep.command for board in boards},
        guide=guide(boards),
        links={name: f"{quote(name)}/{REPORT_HTML}" for name in reports},
        profiles=list(dict.fromkeys(board.sweep.profile for board in boards)),
    )
    folder.mkdir(parents=True, exist_ok=True)
    files.write_atomically(folder / CLAIMS_HTML, page.encode(errors="replace"))
    return folder / CLAIMS_HTML


def overview(claims: list[CheckedClaim]) -> ReportTable:
    """Each claim's verdict, and the result of its first test. Claims with the same title stand together."""
    has_several_profiles = len({claim.profile for claim in claims}) > 1
    titles = list(dict.fromkeys(claim.title for claim in claims))
    rows = [
        {
            "Claim": claim.title,
            "Profile": claim.profile * has_several_profiles,
            "Verdict": wording.label(claim),
            "First test": _test_label(claim.checks[0]),
            "Effect": NumberText(wording.number(claim.checks[0].effect, signed=True)),
            "Direction": claim.checks[0].direction or "",
            "Size": claim.checks[0].size or "",
            "Assuming": "; ".join(dict.fromkeys(check.assumption for check in claim.checks if check.assumption)),
            "Traps": _kinds(claim.traps),
        }
        for claim in sorted(claims, key=lambda claim: titles.index(claim.title))
    ]
    return ReportTable.of("claims", rows)


def agreement_table(tests: list[Agreement]) -> ReportTable:
    rows = [
        {
            "Claim": test.title,
            "Test": _test_label(test),
            "Effects": "\n".join(
                f"{profile}: {wording.number(effect, signed=True)}"
                for profile, effect in zip(test.profiles, test.effects, strict=True)
            ),
            "Difference": NumberText(wording.number(test.effect, signed=True)),
            "95% interval": NumberText(wording.interval(test)),
            "Margin": NumberText(test.margin or ""),
            "Verdict": wording.label(test) + wording.assuming(test),
        }
        for test in tests
    ]
    return ReportTable.of("agreement", rows)


def comparisons(boards: list[Scoreboard]) -> ReportTable:
    """Every comparison and main effect, as in its sweep's own report."""
    rows = []
    for board in boards:
        verdicts = board.verdicts()
        changes = [f"{each.arm} vs {each.baseline}" for each in verdicts.comparisons]
        changes += [f"main effect of {each.factor}" for each in verdicts.main_effects]
        rows += [
            {
                "Sweep": f"{board.sweep.name} ({board.sweep.profile})",
                "Change": change,
                "Where": cell_label(effect.cell),
                "Effect": NumberText(wording.number(effect.effect, signed=True)),
                "Interval": NumberText(wording.interval(effect)),
                "Confidence": NumberText(wording.confidence(effect)),
                "Verdict": wording.label(effect) + wording.assuming(effect),
            }
            for change, effect in zip(changes, [*verdicts.comparisons, *verdicts.main_effects], strict=True)
        ]
    return ReportTable.of("comparisons", rows)


def details(claim: CheckedClaim) -> ReportTable:
    """One row per test, followed by a row for each cell that the test averages over."""
    rows = []
    for check in claim.checks:
        expected, only_cell = check.expected, check.cells[0].cell if len(check.cells) == 1 else None
        where = cell_label(only_cell or expected.where) or ("all cells" if len(check.cells) > 1 else "")
        if expected.minus:
            where = f"for {where} {'as' if expected.direction == 'same' else 'than'} for {cell_label(expected.minus)}"
        verdict = wording.label(check) + wording.assuming(check)
        verdict += f". {check.reason}" * bool(check.reason)
        outcome = {**_effect_columns(check), "Margin": NumberText(expected.margin or ""), "Verdict": verdict}
        rows.append({"Expected": _expected(check), "Where": where, **outcome})
        rows += [
            {"Where": cell_label(cell_effect.cell), **_effect_columns(cell_effect)}
            for cell_effect in check.cells
            if only_cell is None
        ]
    return ReportTable.of(claim.title, rows)


def guide(boards: list[Scoreboard]) -> ReportTable:
    """One row per arm and verdict, using each sweep's own metric and correction. Changes that help come first."""
    settings: dict[tuple[str, str, str, str], list[str]] = {}
    for board in boards:
        sweep = board.sweep
        for comparison in board.verdicts().comparisons:
            if comparison.role == "arm" and comparison.verdict in ADVICE:
                key = (comparison.verdict, f"{comparison.arm} vs {comparison.baseline}", sweep.name, sweep.profile)
                settings.setdefault(key, []).append(_setting(comparison, sweep))
    has_several_profiles = len({board.sweep.profile for board in boards}) > 1
    rows = [
        {
            "Advice": advice,
            "Change": change,
            "Where": "\n".join(lines),
            "Sweep": f"{name} ({profile})" if has_several_profiles else name,
        }
        for advised_verdict, advice in ADVICE.items()
        for (verdict, change, name, profile), lines in settings.items()
        if verdict == advised_verdict
    ]
    return ReportTable.of("guide", rows)


def _setting(comparison: Comparison, sweep: Manifest) -> str:
    arms = ("", comparison.arm, comparison.baseline, sweep.baseline)
    traps = _kinds([trap for trap in sweep.traps if trap.arm in arms and trap.cell in ({}, comparison.cell)])
    direction = f"slightly {comparison.direction}" * (comparison.verdict == "equivalent" and bool(comparison.direction))
    assumption = wording.assuming(comparison).removeprefix(", ")
    warnings = ", ".join(filter(None, [direction, assumption, "provisional" * comparison.provisional, traps]))
    return (cell_label(comparison.cell) or "the sweep's only setting") + f" ({warnings})" * bool(warnings)


def _test_label(test: Check | Agreement) -> str:
    return f"{contrast_label(test.expected)}, in {test.quantity}"


def _kinds(traps: list[Trap]) -> str:
    return ", ".join(dict.fromkeys(trap.kind for trap in traps))


def _expected(check: Check) -> str:
    expected = check.expected
    if expected.minus:
        change = "the same" if expected.direction == "same" else expected.direction
        return f"The effect of {expected.arm} vs {expected.against} on {check.quantity} is {change}"
    relation = {"higher": "is higher than", "lower": "is lower than", "same": "is the same as"}[expected.direction]
    return f"{expected.arm} {relation} {expected.against} in {check.quantity}"


def _effect_columns(effect: Effect) -> dict[str, str]:
    return {
        "Effect": NumberText(wording.number(effect.effect, signed=True)),
        "95% interval": NumberText(wording.interval(effect)),
        "Shown to be": ", ".join(filter(None, (effect.direction, effect.size))),
    }
