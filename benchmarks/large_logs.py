"""Time `ablate compare` on 100 synthetic logs of 50 MB each. They are written to a temporary folder in FOLDER.

    python benchmarks/large_logs.py FOLDER [--kind console|file|state|events] [--logs 100] [--megabytes 50]

Every byte of a log is metrics, which is the worst case: real console output is mostly other text.
"""

import argparse
import json
import resource
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from tensorboard.compat.proto.event_pb2 import Event

SCORE, EVERY = "val-core/gsm8k/acc/mean@1", 10
SAMPLES = ("critic/score", "critic/rewards", "critic/advantages", "critic/returns", "response_length", "prompt_length")
PHASES = ("gen", "reward", "old_log_prob", "ref", "adv", "update_actor", "update_weights", "step")
ACTOR = ("entropy", "kl_loss", "kl_coef", "pg_loss", "pg_clipfrac", "ppo_kl", "pg_clipfrac_lower", "grad_norm", "lr")
# About what verl logs at each step of GRPO.
NAMES = [
    *(f"global_seqlen/{name}" for name in ("min", "max", "minmax_diff", "balanced_min", "balanced_max", "mean")),
    *(f"actor/{name}" for name in ACTOR),
    *(f"{name}/{part}" for name in (*SAMPLES, "response_length_non_aborted") for part in ("mean", "max", "min")),
    *(f"{name}/clip_ratio" for name in ("response_length", "prompt_length", "response_length_non_aborted")),
    *(f"{unit}/{phase}" for unit in ("timing_s", "timing_per_token_ms") for phase in PHASES),
    *(f"timing_s/agent_loop/{a}/{b}" for a in ("generate_sequences", "tool_calls") for b in ("min", "max", "mean")),
    *(f"num_turns/{part}" for part in ("min", "max", "mean")),
    *(f"perf/{name}" for name in ("mfu/actor", "max_memory_allocated_gb", "max_memory_reserved_gb")),
    *(f"perf/{name}" for name in ("cpu_memory_used_gb", "total_num_tokens", "time_per_step", "throughput")),
]
Encoder = Callable[[int, dict[str, float]], bytes]


def console(step: int, metrics: dict[str, float]) -> bytes:
    fields = " - ".join(f"{name}:{value}" for name, value in metrics.items())
    progress = f"\rTraining Progress:  10%|█         | {step}/? [00:01<00:02]"
    return f"\x1b[36m(TaskRunner pid=4321)\x1b[0m step:{step} - {fields}\n{progress}\n".encode()


def file_logger(step: int, metrics: dict[str, float]) -> bytes:
    return json.dumps({"step": step, "data": metrics}, separators=(",", ":")).encode() + b"\n"


def state(step: int, metrics: dict[str, float]) -> bytes:
    return b"," * bool(step) + json.dumps(metrics | {"step": step}, indent=6).encode()


def events(step: int, metrics: dict[str, float]) -> bytes:
    """The checksums are left at zero, because the reader skips them."""
    summaries = ({"value": [{"tag": name, "simple_value": value}]} for name, value in metrics.items())
    records = (Event(wall_time=1.8e9, step=step, summary=summary).SerializeToString() for summary in summaries)
    return b"".join(struct.pack("<QI", len(record), 0) + record + bytes(4) for record in records)


KINDS: dict[str, tuple[Encoder, str]] = {
    "console": (console, "run.log"),
    "file": (file_logger, "run.jsonl"),
    "state": (state, "trainer_state.json"),
    "events": (events, "events.out.tfevents.1"),
}


def write_logs(folder: Path, kind: str, count: int, size: float) -> int:
    """Return the number of steps. The runs share the steps between evaluations, so that writing them is quick."""
    (encode, file_name), rng = KINDS[kind], np.random.default_rng(0)

    def metrics() -> dict[str, float]:
        return dict(zip(NAMES, rng.uniform(0.4, 0.6, len(NAMES)).tolist(), strict=True))

    rows: list[bytes] = []
    while (size := size - len(rows[-1] if rows else b"")) > 0:
        rows.append(encode(len(rows), metrics()))
    start, end = (b'{"log_history": [', b"]}") if kind == "state" else (b"", b"")
    for run in range(count):
        for step in range(0, len(rows), EVERY):
            score = 0.2 + (0.4 + run % 2 / 20) * step / len(rows) + rng.normal(0, 0.01)
            rows[step] = encode(step, metrics() | {SCORE: score})
        (run_folder := folder / f"{('grpo', 'dapo')[run % 2]}-{run // 2}").mkdir()
        (run_folder / file_name).write_bytes(start + b"".join(rows) + end)
    return len(rows)


def measure(folder: Path) -> tuple[float, float]:
    """The seconds, and the peak of the resident memory of all the command's processes together, in MB."""
    command = [sys.executable, "-m", "ablate", "compare", "grpo=grpo-*", "dapo=dapo-*", "--score", SCORE]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, cwd=folder) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.1)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--kind", choices=KINDS, default="console")
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--megabytes", type=float, default=50)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        steps = write_logs(Path(temporary), options.kind, options.logs, options.megabytes * 1e6)
        seconds, megabytes = measure(Path(temporary))
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"{options.logs} logs of {steps} steps: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), {megabytes:.0f} MB")
