"""`make bench`: time ablate and TRL on the same work, alternating between them. See docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import fmean, median

import psutil

ONE_RUN = Path(__file__).with_name("one_run.py")
SIDES = ("ablate", "trl")
MINIMAL_EVAL = [
    "eval.problems=1",
    "eval.samples=1",
    "eval.every=1000",
    "train.checkpoint_every=null",
    "train.device=cpu",
]
SWEEP_RUNS = 12
SWEEP = {"base": {"tricks": ["group_mean", "group_std"]}, "arms": {"grpo": {}}}
PRETRAINED_STEPS = 8


def one_run(side: str, profile: str, seed: int, overrides: list[str], threads: int = 1) -> dict:
    command = [sys.executable, ONE_RUN, side, profile, str(seed), *overrides, f"train.threads={threads}"]
    process = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": str(threads)}
    )
    if process.returncode:
        sys.exit(process.stderr)
    result = json.loads(process.stdout)
    return result | {"reward": fmean(result["rewards"][-max(2, len(result["rewards"]) // 10) :])}


def lab_run(side: str, seed: int) -> dict:
    return one_run(side, "lab", seed, ["across.kind=[base]", *MINIMAL_EVAL])


def pretrained_step(side: str, seed: int) -> dict:
    result = one_run(
        side, "small", seed, ["across.kind=[aligned]", f"train.steps={PRETRAINED_STEPS}", *MINIMAL_EVAL], threads=2
    )
    return result | {"seconds": result["stepping"] / PRETRAINED_STEPS, "tokens": result["tokens"] / PRETRAINED_STEPS}


def sweep(side: str, seed: int) -> dict:
    """Run a sweep with evaluation. Its `reward` is the accuracy at the last evaluation."""
    seeds = range(seed * SWEEP_RUNS, (seed + 1) * SWEEP_RUNS)
    return run_and_measure(sweep_by_ablate if side == "ablate" else sweep_by_trl, seeds)


def run_and_measure(work, *arguments) -> dict:
    start, peak = time.perf_counter(), 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work, *arguments)
        while not running.done():
            peak = max(peak, memory_of_children())
            wait([running], timeout=2)
    return running.result() | {"seconds": time.perf_counter() - start, "gib": peak / 2**30}


def sweep_by_ablate(seeds: range, *overrides: str) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "sweep.yaml").write_text(json.dumps(SWEEP | {"seeds": list(seeds)}))
        command = [sys.executable, "-m", "ablate", "run", "sweep.yaml", *overrides, "--jobs", "2"]
        subprocess.run(command, cwd=scratch, check=True, capture_output=True)
        files = Path(scratch).glob("runs/store/*/metrics.jsonl")
        runs = [[json.loads(line)["metrics"] for line in file.read_text().splitlines()] for file in files]
    return {
        "tokens": sum(steps[-1]["tokens/total"] for steps in runs),
        "reward": fmean(steps[-1]["eval/accuracy"] for steps in runs),
        "busy": sum(step.get("time/step", 0) + step.get("time/eval", 0) for steps in runs for step in steps) / 2,
    }


def sweep_by_trl(seeds: range) -> dict:
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda seed: one_run("trl", "lab", seed, ["across.kind=[base]"]), seeds))
    return {"tokens": sum(run["tokens"] for run in runs), "reward": fmean(run["accuracies"][-1] for run in runs)}


def memory_of_children() -> int:
    """Shared pages count once."""
    try:
        return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))
    except psutil.Error:
        return 0


def compare(work, rounds: int) -> float:
    results: dict[str, list[dict]] = {side: [] for side in SIDES}
    for seed in range(rounds):
        for side in SIDES[:: -1 if seed % 2 else 1]:
            results[side].append(work(side, seed))
    ratios = [trl_run["seconds"] / ablate_run["seconds"] for ablate_run, trl_run in zip(*results.values(), strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {rounds} rounds"
    print(f"{work.__name__}: {median(ratios):.2f} times TRL's speed ({spread})")
    for side, runs in results.items():
        seconds, gib = median(run["seconds"] for run in runs), max(run["gib"] for run in runs)
        speed, rewards = (
            median(run["tokens"] / run["seconds"] for run in runs),
            [f"{run['reward']:.2f}" for run in runs],
        )
        print(
            f"  {side:6} {seconds:7.1f} s {speed:8,.0f} tokens/s {gib:5.2f} GiB  reward {', '.join(rewards)}",
            flush=True,
        )
    if phases := [run["phases"] for run in results["ablate"] if "phases" in run]:
        shares = {
            name: sum(run_phases[name] for run_phases in phases) / sum(run_phases["step"] for run_phases in phases)
            for name in ("sample", "grade", "score", "update")
        }
        print("  ablate's steps: " + ", ".join(f"{name} {share:.0%}" for name, share in shares.items()), flush=True)
    if overheads := [run["seconds"] - run["busy"] for run in results["ablate"] if "busy" in run]:
        print(f"  ablate outside its steps and evaluations: {median(overheads):.1f} s", flush=True)
    return median(ratios)


if __name__ == "__main__":
    benchmarks = {work.__name__: (work, rounds) for work, rounds in ((lab_run, 3), (pretrained_step, 2), (sweep, 2))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=benchmarks, action="append")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--json", action="store_true", help="End with the median ratios as one line of JSON.")
    arguments = parser.parse_args()
    speedups = {
        name: round(compare(benchmarks[name][0], arguments.rounds or benchmarks[name][1]), 2)
        for name in arguments.only or benchmarks
    }
    if arguments.json:
        print(json.dumps(speedups))
