"""Measure the time and memory needed to make a Parquet file in verl's format ready for training.

Ready means read, validated, deduplicated, split from the evaluation data and checked for overlong prompts. The whole
command is also timed, with one tiny training step. Usage: python benchmarks/large_data.py [ROWS...]
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

WORDS = "each of the apples costs three times as much as a pear and she buys more than half in one week".split()  # noqa: SIM905
SWEEP = """
profile: own
seeds: 1
arms: {only: {}}
base:
  model.path: HuggingFaceTB/SmolLM2-135M-Instruct
  data: {train: train.parquet, max_prompt_tokens: 1024, overlong: filter}
  rollout: {prompts: 1, group_size: 1, max_tokens: 1}
  train: {steps: 1, minibatches: 1, device: cpu}
  eval: {problems: 1, samples: 1}
"""
READY = """
import json, resource, time
from pathlib import Path
from ablate.spec import model_source
from ablate.planning.plan import make_plan
from ablate.spec.spec import load_spec
from ablate.train.rollouts.prompts import fit
from ablate.train.rollouts.tokenizer import Tokenizer

folder = Path(model_source.fetch(model_source.locate("HuggingFaceTB/SmolLM2-135M-Instruct", None)).folder)
start = time.perf_counter()
(setup,) = make_plan(load_spec("sweep.yaml")).setups.values()
fitted = fit(setup.dataset, Tokenizer(folder, setup.config))
next(iter(fitted.dataset.train))
print(json.dumps([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]))
"""


def write_rows(path: Path, count: int) -> None:
    """Questions of 20 to 80 words, as in GSM8K. `extra_info` repeats the question and holds a solution."""
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, rng.integers(20, 80))) for _ in range(10_000)]

    def row(n: int) -> dict:
        question = f"{texts[n % 10_000]} {n}?"
        return {
            "data_source": "made/up",
            "prompt": [{"role": "user", "content": question}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(n)},
            "extra_info": {"index": n, "question": question, "answer": f"{texts[n * 7 % 10_000]} #### {n}"},
        }

    with pq.ParquetWriter(path, pa.Table.from_pylist([row(0)]).schema) as writer:
        for start in range(0, count, 50_000):
            writer.write_table(pa.Table.from_pylist([row(n) for n in range(start, min(count, start + 50_000))]))


def whole_command(folder: Path) -> tuple[float, float]:
    """Return the seconds taken and the peak GiB of all the command's processes, with shared pages counted once."""
    start, peak = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen([sys.executable, "-m", "ablate", "run", "sweep.yaml"], cwd=folder, **quiet) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(x.memory_full_info().pss for x in (process, *process.children(recursive=True))))
            time.sleep(0.5)
        assert process.returncode == 0
    return time.perf_counter() - start, peak / 2**30


if __name__ == "__main__":
    for rows in map(int, sys.argv[1:] or (100, 100_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as scratch:
            write_rows(Path(scratch) / "train.parquet", rows)
            (Path(scratch) / "sweep.yaml").write_text(SWEEP)
            ready = json.loads(subprocess.check_output([sys.executable, "-c", READY], cwd=scratch))
            figures = *ready, *whole_command(Path(scratch))
        print(
            f"{rows:,} rows:",
            "ready in {:.1f} s and {:.2f} GiB. The whole command: {:.1f} s and {:.2f} GiB.".format(*figures),
        )
