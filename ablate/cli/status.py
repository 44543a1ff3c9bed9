"""Prints the output of `ablate status`."""

from collections import Counter
from pathlib import Path
from typing import Any

from ablate.cli.output import say, say_json
from ablate.launch.stalls import stall_of
from ablate.records.manifest import TRIALS, Manifest, run_label, stored_manifests
from ablate.records.run_folder import Outcome, RunFolder, stored_ids


def stored_trials(sweep: str | None, out: Path) -> list[Manifest]:
    """Return the manifests of search trials, which are stored before the sweep itself has a plan."""
    names = [path.parent.name for path in sorted(out.glob(f"*/{TRIALS}")) if sweep in (None, path.parent.name)]
    manifests = [manifest for name in names for manifest in stored_manifests(out, name, TRIALS)]
    return [manifest.model_copy(update={"name": f"{manifest.name}, trials"}) for manifest in manifests]


def print_status(manifests: list[Manifest], out: Path, *, as_json: bool) -> None:
    if as_json:
        say_json({"sweeps": [{"name": manifest.name, "runs": run_states(manifest, out)} for manifest in manifests]})
        return
    if not manifests:
        say(f"There is no sweep in {out}.")
    for manifest in manifests:
        runs = run_states(manifest, out)
        states = ["stalled" if run["stalled"] else "running" if run["running"] else run["status"] for run in runs]
        say(f"{manifest.name}: {', '.join(f'{count} {state}' for state, count in Counter(states).items())}")
        for (variant, seed, run_id), run, state in zip(manifest.runs(), runs, states, strict=True):
            if state not in ("finished", "pending") or run["reason"]:
                reason = f"It seems stuck: {run['stalled']}." if run["stalled"] else run["reason"]
                progress = f"step {run['step']}/{run['steps']}"
                say(f"  {run_id}  {run_label(variant, seed)}: {state}, {progress}. {reason}".rstrip())


def run_states(manifest: Manifest, out: Path) -> list[dict[str, Any]]:
    runs, started_ids = [], stored_ids(out)
    for variant, seed, run_id in manifest.runs():
        folder = RunFolder(out, run_id) if run_id in started_ids else None
        runs.append(
            {
                "id": run_id,
                "arm": variant.arm,
                "cell": variant.cell,
                "seed": seed,
                **vars(folder.outcome() if folder else Outcome("pending")),
                "running": (is_running := bool(folder and folder.is_running())),
                "stalled": stall_of(folder) if folder and is_running else None,
                "step": folder.steps_done() if folder else 0,
                "steps": variant.evaluation_steps[-1],
            }
        )
    return runs
