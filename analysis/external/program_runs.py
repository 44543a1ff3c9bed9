"""Notes and traps for a sweep whose runs are the user's own program. They are those that `ablate compare` gives."""

from ablate.analysis.external.log_caveats import is_short, log_notes, log_traps
from ablate.analysis.external.mismatches import mismatch_traps
from ablate.analysis.runs import Run, by_arm
from ablate.records.manifest import Manifest, Trap
from ablate.trainer_logs.digests import Digest
from ablate.trainer_logs.log import LOG_FACTS, Log


def caveats(manifest: Manifest, runs: list[Run]) -> tuple[list[str], list[Trap]]:
    digests = {run.id: _digest(run) for run in runs if run.variant.is_command and run.ended}
    if not digests:
        return [], []
    shared = {(trap.arm, repr(trap.cell)) for trap in manifest.traps if trap.kind == "identical"}
    finished = {digests[run.id].log.name for run in runs if run.outcome.status == "finished"}
    traps = [
        trap
        for trap in mismatch_traps(runs, manifest.baseline)
        if trap.kind != "same_as_baseline" or (trap.arm, repr(trap.cell)) not in shared
    ]
    for arms in by_arm(run for run in runs if run.ended):
        cell = next(iter(arms.values()))[0].variant.cell
        by_name = {arm: [digests[run.id] for run in arm_runs] for arm, arm_runs in arms.items()}
        traps += log_traps(by_name, manifest.criterion, cell)
        for arm, arm_digests in by_name.items():
            if short := [each.log for each in arm_digests if is_short(each.log) and each.log.name in finished]:
                message = (
                    f"{len(short)} of {len(arm_digests)} runs exited with status 0 before their planned steps "
                    f"({short[0].name} at step {short[0].last_step} of {short[0].planned_steps}), and are scored "
                    "where they ended. If a script hid a crash, mend it and use --rerun."
                )
                traps.append(Trap(kind="unfinished_runs", arm=arm, cell=cell, message=message))
    return log_notes([each.log for each in digests.values()], manifest.criterion.metric), traps


def _digest(run: Run) -> Digest:
    facts, metric = run.trainer or {"kind": "a log"}, run.criterion.metric
    scores = {metric: run.metrics.series(metric)} if metric in run.metrics.columns else {}
    log = Log(f"run {run.id}", series=scores, **{name: facts[name] for name in LOG_FACTS if name in facts})
    return Digest(log, run.metrics.steps, run.metrics.columns, facts.get("discards_responses", False))
