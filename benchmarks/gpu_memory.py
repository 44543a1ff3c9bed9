"""Compare the GPU memory estimate of `ablate plan` with what nvidia-smi measures, on an otherwise idle GPU.

The model has the shape of Qwen3-1.7B and random weights, so every response reaches the token limit.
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
MONITOR_COMMAND = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=50"]


def ablate(folder: Path, command: str, layout: list[str]) -> dict:
    arguments = [sys.executable, "-m", "ablate", command, str(folder / "sweep.yaml"), f"model.path={folder / 'model'}"]
    process = subprocess.run([*arguments, *layout, "--out", str(folder / "runs"), "--json"], stdout=subprocess.PIPE)
    process.check_returncode()
    return json.loads(process.stdout)


def measure(folder: Path, layout: list[str]) -> None:
    estimate = ablate(folder, "plan", layout)["estimate"]["gpu_gib"]
    with tempfile.TemporaryFile("w+") as readings, subprocess.Popen(MONITOR_COMMAND, stdout=readings) as monitor:
        try:
            ablate(folder, "run", layout)
        finally:
            monitor.terminate()
        monitor.wait()
        readings.seek(0)
        peak = max(map(int, readings.read().split())) / 1024
    print(f"{' '.join(layout) or 'defaults'}: estimated {estimate:.1f} GiB, measured {peak:.1f} GiB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        AutoModelForCausalLM.from_config(SHAPE, dtype=torch.bfloat16).save_pretrained(folder / "model")
        for file in (lab.WEIGHTS / "qwen3-small-base").glob("tokenizer*"):
            shutil.copy(file, folder / "model")
        (folder / "sweep.yaml").write_text(json.dumps(SWEEP))
        for layout in LAYOUTS:
            measure(folder, layout)
