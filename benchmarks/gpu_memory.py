"""Sets `ablate plan`'s estimate of GPU memory beside what nvidia-smi shows, on an otherwise idle GPU.

The model has Qwen3-1.7B's shape and random weights, so every response runs to the limit.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from ablate import lab

SHAPE = Qwen3Config(
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=151936,
    tie_word_embeddings=True,
)
SWEEP = {
    "arms": {"only": {}},
    "seeds": 1,
    "base": {
        "data.template": "1 " * 1018 + "{question}",
        "tricks": ["random_reward", "group_mean"],  # Responses without an advantage would skip the update.
        "rollout": {"prompts": 4, "group_size": 8, "max_tokens": 64, "batch_size": 32},
        "train": {"device": "cuda", "steps": 1, "minibatches": 2, "micro_tokens": 8192, "threads": 8},
        "eval": {"problems": 1, "samples": 1, "max_tokens": 1},
    },
}
LAYOUTS = (
    [],
    ["train.activation_checkpointing=true", "recipe=grpo"],
    ["train.activation_checkpointing=true", "train.offload=true"],
)
WATCH = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=50"]


def ablate(folder: Path, command: str, layout: list[str]) -> dict:
    arguments = [sys.executable, "-m", "ablate", command, str(folder / "sweep.yaml"), f"model.path={folder / 'model'}"]
    done = subprocess.run([*arguments, *layout, "--out", str(folder / "runs"), "--json"], stdout=subprocess.PIPE)
    done.check_returncode()
    return json.loads(done.stdout)


def measure(folder: Path, layout: list[str]) -> None:
    estimate = ablate(folder, "plan", layout)["estimate"]["gpu_gib"]
    with tempfile.TemporaryFile("w+") as readings, subprocess.Popen(WATCH, stdout=readings) as watch:
        try:
            ablate(folder, "run", layout)
        finally:
            watch.terminate()
        watch.wait()
        readings.seek(0)
        peak = max(map(int, readings.read().split())) / 1024
    print(f"{' '.join(layout) or 'defaults'}: estimated {estimate:.1f} GiB, measured {peak:.1f} GiB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        AutoModelForCausalLM.from_config(SHAPE, dtype=torch.bfloat16).save_pretrained(home / "model")
        for file in (lab.WEIGHTS / "qwen3-small-base").glob("tokenizer*"):
            shutil.copy(file, home / "model")
        (home / "sweep.yaml").write_text(json.dumps(SWEEP))
        for each in LAYOUTS:
            measure(home, each)
