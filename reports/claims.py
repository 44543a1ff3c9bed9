"""One page for the claims of many sweeps, and a guide that is made from their verdicts."""

from pathlib import Path
from urllib.parse import quote

from ablate.analysis.claims import Check, CheckedClaim, Effect, check_claims
from ablate.analysis.scoreboard import Scoreboard, encoded, read_scoreboards
from ablate.analysis.verdicts import Comparison, decide
from ablate.errors import InputError
from ablate.records import files
from ablate.records.manifest import CLAIMS_HTML, REPORT_HTML, SCORES, Manifest, Trap, cell_label
from ablate.reports import wording
from ablate.reports.exports import Figure, ReportTable
from ablate.reports.rendering import render
from ablate.terminal import tell

ADVICE = {"helps": "Use it", "hurts": "Avoid it", "equivalent": "No difference"}


def update_claims(board: Scoreboard | None, name: str, out: Path) -> None:
    """Keep this sweep's scores, and write the page of all the sweeps in the folder that have claims."""
    own = out / name / SCORES
    if board:
        files.write_atomically(own, encoded([board]))
    elif own.exists():
        own.unlink()
    else:
        return
    boards = []
    for path in sorted(out.glob(f"*/{SCORES}")):
        try:
            boards += read_scoreboards(path)
        except InputError as error:  # Another's damaged file must not cost this sweep its report.
            tell(f"The page of claims leaves a sweep out: {error}")
    files.write_atomically(out / SCORES, encoded(boards))
    write_claims(boards, out)


def write_claims(boards: list[Scoreboard], folder: Path) -> Path:
    claims = [claim for board in boards for claim in check_claims(board)]
    reports = [board.sweep.name for board in boards if (folder / board.sweep.name / REPORT_HTML).exists()]
    page = render(
        "claims.html.j2",
        sweep={"name": "claims"},
        overview=overview(claims),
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
    has_several_profiles = len({each.profile for each in claims}) > 1
    rows = [
        {
            "Claim": each.title,
            "Profile": each.profile * has_several_profiles,
            "Verdict": wording.label(each),
            "Traps": _kinds(each.traps),
        }
        for each in claims
    ]
    return ReportTable.of("claims", rows)


def details(claim: CheckedClaim) -> ReportTable:
    """Each test, and under it the cells that it pools."""
    rows = []
    for check in claim.checks:
        expected, only = check.expected, check.cells[0].cell if len(check.cells) == 1 else None
        where = cell_label(only or expected.where) or ("all cells" if len(check.cells) > 1 else "")
        if expected.minus:
            where = f"for {where} {'as' if expected.direction == 'same' else 'than'} for {cell_label(expected.minus)}"
        verdict = f"{wording.label(check)}. {check.reason}" if check.reason else wording.label(check)
        outcome = {**_figures(check), "Margin": Figure(expected.margin or ""), "Verdict": verdict}
        rows.append({"Expected": _expected(check), "Where": where, **outcome})
        rows += [{"Where": cell_label(each.cell), **_figures(each)} for each in check.cells if only is None]
    return ReportTable.of(claim.title, rows)


def guide(boards: list[Scoreboard]) -> ReportTable:
    """A row for each arm and verdict, by its sweep's own metric and correction. What to use comes first."""
    settings: dict[tuple[str, str, str, str], list[str]] = {}
    for board in boards:
        sweep = board.sweep
        for each in decide(sweep, board.runs(sweep.criterion.metric)).comparisons:
            if each.role == "arm" and each.verdict in ADVICE:
                key = (each.verdict, f"{each.arm}, against {each.baseline}", sweep.name, sweep.profile)
                settings.setdefault(key, []).append(_setting(each, sweep))
    has_several_profiles = len({board.sweep.profile for board in boards}) > 1
    rows = [
        {
            "Advice": advice,
            "Change": change,
            "Where": "\n".join(lines),
            "Sweep": f"{name} ({profile})" if has_several_profiles else name,
        }
        for wanted, advice in ADVICE.items()
        for (verdict, change, name, profile), lines in settings.items()
        if verdict == wanted
    ]
    return ReportTable.of("guide", rows)


def _setting(found: Comparison, sweep: Manifest) -> str:
    arms = (found.arm, found.baseline, sweep.baseline)
    traps = _kinds([trap for trap in sweep.traps if trap.arm in arms and trap.cell == found.cell])
    doubts = ", ".join(filter(None, ["provisional" * found.provisional, traps]))
    return (cell_label(found.cell) or "as run") + f" ({doubts})" * bool(doubts)


def _kinds(traps: list[Trap]) -> str:
    return ", ".join(dict.fromkeys(trap.kind for trap in traps))


def _expected(check: Check) -> str:
    expected = check.expected
    if expected.minus:
        change = "the same" if expected.direction == "same" else expected.direction
        return f"The effect of {expected.arm} against {expected.against} on {check.quantity} is {change}"
    relation = {"higher": "above", "lower": "below", "same": "the same as"}[expected.direction]
    return f"{expected.arm} {relation} {expected.against} in {check.quantity}"


def _figures(found: Effect) -> dict[str, str]:
    return {
        "Effect": Figure(wording.number(found.effect, signed=True)),
        "95% interval": Figure(wording.interval(found)),
    }
