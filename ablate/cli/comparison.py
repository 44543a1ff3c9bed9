"""`ablate compare` on a scores.jsonl, whose claims it checks again."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ablate.analysis.agreement import agreements
from ablate.analysis.claims import check_claims
from ablate.analysis.scoreboard import Scoreboard, read_scoreboards
from ablate.analysis.verdicts import Tested
from ablate.cli.output import say_json, say_table
from ablate.cli.verdicts import print_claims
from ablate.comparing import Request, free_name
from ablate.errors import InputError
from ablate.reports.claims import comparisons, write_claims


def holds_claims(path: Path) -> bool:
    """Whether the file is a scores.jsonl from `ablate run`, even if a tool has since reordered its keys."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(2**20)
        return all(key in start for key in (b'"sweep"', b'"evaluation_steps"', b'"run_ids"'))
    return False


def check_claims_again(path: Path, request: Request, *, as_json: bool) -> None:
    if flags := [flag.replace("_", "-") for flag in request.flags() if flag not in ("name", "out")]:
        raise InputError(f"{path} already contains each sweep's design and criterion, so --{flags[0]} does not apply.")
    boards = read_scoreboards(path)
    page = write_claims(boards, request.out / free_name(request.name, path.stem, request.out))
    claims = [claim for board in boards for claim in check_claims(board)]
    if as_json:
        agreement = [each.model_dump() for each in agreements(boards)]
        sweeps = [_verdicts(board) for board in boards]
        say_json({"claims": [claim.model_dump() for claim in claims], "agreement": agreement, "sweeps": sweeps})
    else:
        if (table := comparisons([board for board in boards if not board.sweep.claims])).rows:
            say_table([heading.lower() for heading in table.headings], table.rows)
        print_claims(claims, page)


def _verdicts(board: Scoreboard) -> dict[str, Any]:
    """The part of a sweep's report.json that its scores alone determine."""
    verdicts = board.verdicts()
    fields = {*Tested.model_fields, "arm", "baseline", "factor"}
    return {
        "name": board.sweep.name,
        "profile": board.sweep.profile,
        "comparisons": [each.model_dump(include=fields) for each in verdicts.comparisons],
        "main_effects": [each.model_dump(include=fields) for each in verdicts.main_effects],
    }
