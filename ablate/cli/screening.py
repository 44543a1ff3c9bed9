"""`ablate screen`, and what it prints."""

from contextlib import closing
from pathlib import Path

from ablate.cli.output import say, say_json, say_table
from ablate.errors import Origin
from ablate.launch.execute import check_writable, open_launcher
from ablate.spec.spec import Spec
from ablate.sweep.screen import screen

BAR_WIDTH = 20


def run_screen(
    spec: Spec,
    steps: list[int],
    out: Path,
    jobs: int | None,
    ray: str | None,
    *,
    catalogue: bool,
    rerun: bool,
    as_json: bool,
) -> None:
    check_writable(out, Origin("--out"))
    with closing(open_launcher(ray, jobs)) as launcher:
        ranking = screen(spec, launcher, out, steps, catalogue=catalogue, rerun=rerun)
    from ablate.reports.screen import table, write_screen

    page = write_screen(ranking, out)
    if as_json:
        say_json(ranking.summary())
        return
    say("\nA shift is the distance between an arm's update and the baseline's, as a share of the baseline's update.")
    say("It has no sign, so it ranks what to test and is not a verdict.\n")
    shifts = table(ranking)
    rows = [dict(zip(map(str.lower, shifts.headings), row, strict=True)) for row in shifts.rows]
    sizes = [float(row.get("mean shift", "").rstrip("%") or 0) for row in rows]
    for row, size in zip(rows, sizes, strict=True):
        row |= {"": "#" * round(BAR_WIDTH * size / (max(sizes) or 1)), "note": row.pop("note", "")}
    say_table(list(rows[0]), (list(row.values()) for row in rows))
    for note in ranking.notes:
        say(note)
    if ranking.sweep:
        say(f"\nThis sweep would test the top arms:\n\n{ranking.sweep}")
    say(f"Figure: {page}")
