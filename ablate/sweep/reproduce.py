"""What can be done with one stored run: make it again, or export its weights."""

import math
import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import stdev
from typing import Any

from ablate.config import RunConfig
from ablate.errors import InputError
from ablate.launch.local import LocalLauncher
from ablate.planning.job import Job, Rescoring
from ablate.records import files
from ablate.records.environment import HARDWARE, environment_changes
from ablate.records.run_folder import RESULTS, STORE, RunFolder
from ablate.run_ids import ingredients
from ablate.run_ids.changes import changed_ingredients
from ablate.run_ids.code import aliases_in
from ablate.spec import model_source
from ablate.tasks.dataset import load_dataset


def stored_job(folder: RunFolder) -> Job:
    """The job that made this run, with a hub model at the commit that it had."""
    record = _record(folder)
    config, hashed = RunConfig.model_validate(record["config"]), record["hashed"]
    commit = hashed["model"] if len(hashed["model"]) == 40 else None  # A folder's hash is longer.
    model = model_source.locate(config.model.path, commit)
    rescoring = Rescoring.model_validate(hashed["rescoring"]) if "rescoring" in hashed else None
    return Job(
        run_id=record["id"],
        seed=record["seed"],
        config=config,
        model=model,
        rescoring=rescoring,
        code_aliases=list(aliases_in(record)),
    )


def export(folder: RunFolder, target: Path) -> None:
    if folder.outcome().status not in RESULTS or not folder.final_weights.is_dir():
        raise InputError(f"run {folder.path.name} is {folder.outcome().status}, and has no final weights.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists, and is not an empty folder.")
    target.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.absolute().parent, prefix=".ablate-") as scratch:
        files.publish(shutil.copytree(folder.final_weights, Path(scratch) / "weights"), target)


def reproduce(folder: RunFolder) -> dict[str, Any]:
    """Run it again in a scratch folder, and compare. The record is left as it is."""
    job, record = stored_job(folder), _record(folder)
    if folder.outcome().status not in RESULTS or job.rescoring:
        raise InputError(f"run {job.run_id} is not a training run with a result.")
    config = job.config.model_copy(
        update={"train": job.config.train.model_copy(update={"checkpoint_every": None, "checkpoint_dir": None})}
    )
    now = ingredients.of_run(config, job.model.fingerprint, load_dataset(config), job.code_aliases)
    with tempfile.TemporaryDirectory(dir=folder.path.parents[1], prefix=".again-") as scratch:
        job = job.model_copy(update={"run_id": ingredients.run_id(now, job.seed), "config": config, "out": scratch})
        with closing(LocalLauncher()) as launcher:
            launcher.check(job)
            list(launcher.run([job], math.inf))
        again = job.folder()
        before, after = (each.read("provenance") or {} for each in (folder, again))
        changed = [part for part in now if now[part] != record["hashed"].get(part)]
        environment = environment_changes(before, after) if after else {}
        return {
            "id": record["id"],
            "status": again.outcome().status,
            "reason": again.outcome().reason,
            "bit_exact": config.is_bit_exact(),
            "changed": changed + sorted({"hardware" if key in HARDWARE else "versions" for key in environment}),
            "changed_ingredients": changed_ingredients(record, config, now),
            "changed_environment": {key: {"stored": old, "again": new} for key, (old, new) in environment.items()},
            "first_difference": _first_difference(folder, again),
            "accuracy": _last_accuracy(folder),
            "accuracy_again": _last_accuracy(again),
            "std_over_seeds": _spread(folder, record["hashed"]),
        }


def has_failed(comparison: dict[str, Any]) -> bool:
    """Whether `reproduce` found a difference that rounding cannot explain."""
    rounding_may_differ = not comparison["bit_exact"] or (
        comparison["changed_environment"] and not comparison["changed_ingredients"]
    )
    return comparison["status"] == "failed" or bool(comparison["first_difference"] and not rounding_may_differ)


def _record(folder: RunFolder) -> dict[str, Any]:
    if (record := folder.read("config")) is None:
        raise InputError(f"{folder.path} has no config.json.")
    return record


def _first_difference(stored: RunFolder, again: RunFolder) -> dict[str, Any] | None:
    old, new = (
        {(row["step"], name): value for row in folder.rows("metrics") for name, value in row["metrics"].items()}
        for folder in (stored, again)
    )
    for step, name in sorted(old):  # A later release may record more, and that is no difference.
        if not name.startswith("time/") and old[step, name] != new.get((step, name)):
            return {"step": step, "metric": name, "stored": old[step, name], "again": new.get((step, name))}
    return None


def _last_accuracy(folder: RunFolder) -> float | None:
    rows = reversed(folder.rows("metrics"))
    return next((row["metrics"]["eval/accuracy"] for row in rows if "eval/accuracy" in row["metrics"]), None)


def _spread(folder: RunFolder, hashed: dict[str, Any]) -> float | None:
    """Over the finished runs that differ from this one only in their seed."""
    out = folder.path.parents[1]
    others = [RunFolder(out, path.parent.name) for path in out.glob(f"{STORE}/*/config.json")]
    alike = [each for each in others if _record(each)["hashed"] == hashed and each.outcome().status == "finished"]
    scores = [score for each in alike if (score := _last_accuracy(each)) is not None]
    return stdev(scores) if len(scores) > 1 else None
