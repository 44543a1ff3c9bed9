"""Rough figures for what a sweep will cost, from the model's config.json and from runs that were timed."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from ablate import machine
from ablate.config import RunConfig, TrainConfig
from ablate.errors import InputError
from ablate.planning.job import Job
from ablate.planning.plan import Plan
from ablate.records.run_folder import RESULTS, RunFolder, stored_ids

GIB = 2**30
OVERHEAD_BYTES = 3 * GIB  # CUDA's context, kernels, a chunk of logits, fragmentation.
PROMPT_TOKENS = 1024
Pace = tuple[float, float]
"""Seconds per training step, and seconds per evaluation."""
Probe = Callable[[Plan, Job], Pace]


@dataclass(frozen=True)
class Size:
    parameters: int
    embedding: int
    states: int
    """Hidden values for one token, over all the layers."""
    cached: int
    """Keys and values for one token."""


@dataclass(frozen=True)
class Costs:
    gpu_gib: float | None
    """The most that one rank of any run needs. None if no run uses a GPU."""
    disk_gib_a_run: float
    disk_gib: float
    run_hours: float | None
    """For the runs that are missing, one after another. None without a timed run."""
    hours: float | None
    """The same, as many at once as this machine holds."""
    warnings: list[str]


def estimate(plan: Plan, out: Path, *, gpu_gib: float | None = None, probe: Probe | None = None) -> Costs:
    """`gpu_gib` is the memory of one GPU where the sweep will run. By default it is this machine's."""
    begun = {run_id: RunFolder(out, run_id) for run_id in stored_ids(out) & plan.jobs.keys()}
    ended = {run_id for run_id, folder in begun.items() if folder.outcome().status in RESULTS}
    missing = [job for job in plan.jobs.values() if job.run_id not in ended]
    kinds = {id(job.config): job for job in missing}.values()
    sizes = {job.model.folder: size_of(Path(job.model.folder)) for job in kinds}
    capacity = gpu_gib * GIB if gpu_gib else machine.gpu_memory()
    on_gpu = [job for job in kinds if job.config.train.device == "cuda"]
    gpu = max((gpu_bytes(job.config, sizes[job.model.folder], capacity) for job in on_gpu), default=None)
    by_kind = {id(job.config): disk_bytes(job.config, sizes[job.model.folder]) for job in kinds}
    disks = [by_kind[id(job.config)] for job in missing]
    at_once = min(map(_at_once, {job.config.train for job in kinds}), default=1)
    peak = max((peak for _, peak in disks), default=0)
    disk = sum(kept for kept, _ in disks) + min(at_once, len(disks)) * max((b - a for a, b in disks), default=0)
    free = shutil.disk_usage(next(each for each in (out, *out.absolute().parents) if os.path.exists(each))).free
    warnings = []
    if gpu and capacity and gpu > capacity:
        warnings.append(
            f"A rank needs about {gpu / GIB:.0f} GiB, and a GPU has {capacity / GIB:.0f}. Raise train.ranks, lower "
            "train.micro_tokens or rollout.gpu_memory, or set train.activation_checkpointing or train.offload."
        )
    if disk > free:
        warnings.append(f"The sweep needs about {disk / GIB:.0f} GiB of disk, and {out} has {free / GIB:.0f} free.")
    hours = _run_hours(plan, missing, begun, probe=probe)
    together = None if hours is None else hours / max(1, min(at_once, len(missing)))
    return Costs(None if gpu is None else gpu / GIB, peak / GIB, disk / GIB, hours, together, warnings)


def size_of(folder: Path) -> Size:
    """As for a Llama-like decoder. Other architectures come out near enough."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        config = config.get("text_config", config)
    except (ValueError, AttributeError):
        raise InputError(f"{folder / 'config.json'} is not a JSON object.") from None

    def first(*names: str, default: int = 0) -> int:
        return next((config[name] for name in names if type(config.get(name)) is int), default)

    width, layers = first("hidden_size", "n_embd", "d_model"), first("num_hidden_layers", "n_layer")
    heads = first("num_attention_heads", "n_head", default=1)
    head = first("head_dim", default=width // heads)
    keys = first("num_key_value_heads", default=heads) * head
    inner = first("moe_intermediate_size", "intermediate_size", default=4 * width)
    matrices = 3 if "num_key_value_heads" in config else 2  # The newer decoders have a gate.
    layer = 2 * width * (heads * head + keys) + matrices * width * inner * first(
        "num_experts", "num_local_experts", default=1
    )
    embedding = first("vocab_size") * width * (1 if config.get("tie_word_embeddings", True) else 2)
    return Size(layers * layer + embedding, embedding, layers * width, 2 * layers * keys)


def gpu_bytes(config: RunConfig, size: Size, capacity: float | None) -> float:
    """The larger of the training phase and the sampling phase, on one rank."""
    train, rollout = config.train, config.rollout
    value = 2 if train.precision == "bf16" else 4
    length = (config.data.max_prompt_tokens or PROMPT_TOKENS) + max(rollout.max_tokens, config.eval.max_tokens or 0)
    share = 0 if train.offload else size.parameters / train.ranks
    resident = share * 4 * config.stored_floats(2)
    activations = max(train.micro_tokens, length) * size.states * value * (3 if train.activation_checkpointing else 24)
    gathered = size.embedding * (2 * value + 4) if train.sharded else size.parameters * (value % 4)
    if rollout.engine == "vllm":
        least = value * (size.parameters + length * size.cached) / rollout.tensor_parallel + OVERHEAD_BYTES
        # vLLM takes its share of the GPU whatever it needs, and fails if that share is too small.
        sampling = max(resident + max(least, rollout.gpu_memory * (capacity or 0)), least / rollout.gpu_memory)
    else:
        resident += 4 * size.parameters * config.samples_from_a_copy
        sampling = resident + value * ((value < 4) * size.parameters + rollout.batch_size * length * size.cached)
    return max(resident + 4 * share * (not config.lora.rank) + gathered + activations, sampling) + OVERHEAD_BYTES


def disk_bytes(config: RunConfig, size: Size) -> tuple[int, int]:
    """What a finished run keeps under `--out`, and the most that it holds there on the way."""
    train, weights = config.train, 4 * size.parameters
    if train.checkpoint_dir:
        return weights, weights
    written = train.keep_checkpoints + 1 if train.checkpoint_every or train.keep_optimizer else 0
    copies = config.copies()
    each = weights * (3 * (copies.trained - 1) if config.lora.rank else 3 * copies.trained + copies.held)
    return weights + each * train.keep_checkpoints * train.keep_optimizer, weights + each * written


def _at_once(train: TrainConfig) -> int:
    slots = len(machine.gpus()) if train.device == "cuda" else machine.cores() // train.threads
    return max(1, slots // train.ranks)


def _run_hours(plan: Plan, missing: list[Job], begun: dict[str, RunFolder], *, probe: Probe | None) -> float | None:
    """A run is timed by others of its arm, or else by any with its model."""
    timed: dict[object, list[Pace]] = {}
    for job in plan.jobs.values():
        if missing and job.run_id in begun and (pace := pace_of(begun[job.run_id])):
            timed.setdefault(id(job.config), []).append(pace)
            timed.setdefault(job.model, []).append(pace)
    seconds = 0.0
    for job in missing:
        if probe and job.model not in timed:
            timed[job.model] = [probe(plan, job)]
        if not (paces := timed.get(id(job.config)) or timed.get(job.model)):
            return None
        step, evaluation = map(fmean, zip(*paces, strict=True))
        seconds += step * job.config.train.steps + evaluation * len(job.config.evaluation_steps())
    return seconds / 3600


def pace_of(folder: RunFolder) -> Pace | None:
    rows = [row["metrics"] for row in folder.rows("metrics")]
    steps, evaluations = ([row[name] for row in rows if name in row] for name in ("time/step", "time/eval"))
    return (fmean(steps), fmean(evaluations)) if steps and evaluations else None
