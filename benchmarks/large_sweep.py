"""Time the report of 1,056 synthetic 500-step runs, and two plans of about 10,000 runs. Pass an empty folder."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from ablate.planning.plan import make_plan
from ablate.records import metrics
from ablate.records.run_folder import Outcome, RunFolder
from ablate.spec.spec import load_spec

TRICKS = "batch_std clip_higher token_level_loss overlong_filter overlong_penalty dynamic_sampling kl_loss dual_clip"
SWEEP = {
    "question": "Made-up runs: 12 arms in 8 cells",
    "base": {"tricks": ["group_mean"], "train.steps": 500},
    "design": {"add_one": [*TRICKS.split(), "entropy_bonus", "sequence_ratio", "high_entropy_tokens"]},
    "across": {"kind": ["base", "aligned"], "scale": ["small", "large"], "difficulty": ["easy", "hard"]},
    "seeds": 11,
    "margin": 0.05,
}
MANY_ARMS = SWEEP | {"design": {"factorial": TRICKS.split()[:7]}, "seeds": 10}
PROVENANCE = {"git": {}, "versions": {}, "hardware": {"cpu": "none", "gpu": None, "system": "none"}}


def store(spec: Path, out: Path) -> None:
    manifest, rng = make_plan(load_spec(str(spec))).manifest, np.random.default_rng(0)
    manifest.save(out)
    effects = {id(variant): rng.normal(0, 0.04) for variant in manifest.variants}
    for variant, _, run_id in manifest.runs():
        names = [*metrics.TRAINING, *(key.replace("tricks.", "trick/") for key in variant.config if "tricks." in key)]
        final_gain, rows = 0.5 + effects[id(variant)] + rng.normal(0, 0.02), []
        for step, values in enumerate(rng.uniform(0.4, 0.6, (501, len(names))).tolist()):
            row = dict(zip(names, values, strict=True)) | {"tokens/total": 2000 * step, "grader/errors": 0}
            row["grader/timeouts"] = 0
            if step in variant.evaluation_steps:
                row["eval/accuracy"] = 0.2 + final_gain * (1 - np.exp(-step / 150)) + rng.normal(0, 0.01)
            rows.append({"step": step, "time": time.time(), "metrics": row})
        tokens = [[id_, f" word{id_}", int(rng.integers(1, 99))] for id_ in range(100)]
        truncations = dict.fromkeys(("rewarded", "unrewarded"), {"count": 9, "repeating": 2})  # noqa: RUF024
        counts = {"probabilities": rng.integers(1000, 2000, 10).tolist(), "truncated": truncations}
        response = {"answer": "1", "response": "word " * 2000, "score": 1.0, "truncated": False}
        folder = RunFolder(out, run_id)
        with folder.claim():
            folder.append("metrics", rows)
            folder.append("responses", [{"question": f"Question {n}", **response} for n in range(4)])
            folder.write("diagnostics", {"clipped": {"upper": tokens, "lower": tokens}, **counts})
            folder.write("provenance", PROVENANCE)
            folder.end(Outcome("finished"))


def timed(title: str, *arguments: object) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "ablate", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed.")
    print(f"{title}: {time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "large.yaml").write_text(json.dumps(SWEEP))
    (folder / "many_arms.yaml").write_text(json.dumps(MANY_ARMS))
    if not (folder / "runs").exists():
        store(folder / "large.yaml", folder / "runs")
    timed("Report of 1,056 runs", "report", "--out", folder / "runs")
    timed(
        "Plan of 96 arms and cells x 105 seeds", "plan", folder / "large.yaml", "--seeds", 105, "--out", folder / "new"
    )
    timed("Plan of 1,024 arms and cells x 10 seeds", "plan", folder / "many_arms.yaml", "--out", folder / "new")
