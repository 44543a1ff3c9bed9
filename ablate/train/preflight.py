"""Checks that need transformers. They run once, before any run starts."""

import json
from contextlib import closing
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM

from ablate.config import RunConfig
from ablate.config.rewards import FunctionReward, ModelReward, Reward
from ablate.errors import InputError
from ablate.records.metrics import overlong_notes
from ablate.rewards import model as reward_model
from ablate.rewards.process import RewardProcess
from ablate.tasks.dataset import Dataset
from ablate.train.distributed import needs_process_group
from ablate.train.learning.lora import Adapter
from ablate.train.rollouts.prompts import fit
from ablate.train.rollouts.tokenizer import Tokenizer

PROCESS_BYTES = 600 * 2**20
PROMPTS_CHECKED = 64
_checked: set[str] = set()


def preflight(config: RunConfig, model_folder: Path, dataset: Dataset) -> tuple[int, list[str]]:
    """Raise an `InputError` if the model or a reward cannot run on this data.

    Returns a rough upper bound on one rank's RAM, in bytes, and notes about the prompts.
    """
    for key, rewards in (("rewards", config.rewards), ("eval.rewards", config.eval.rewards)):
        try:
            check_rewards(rewards)
        except InputError as error:
            raise InputError(str(error), keys=[key]) from None
    trusted = config.model.trust_remote_code
    try:
        _check_weight_files(model_folder)
        architecture = AutoConfig.from_pretrained(model_folder, trust_remote_code=trusted)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(architecture, trust_remote_code=trusted)
            parameters = model.num_parameters()
            if config.lora.rank:
                Adapter(model, config.lora)
        tokenizer = Tokenizer(model_folder, config)
        fitted = fit(dataset, tokenizer)
        largest = [part.take(part.facts["bytes"].argsort()[-PROMPTS_CHECKED:]) for part in fitted.dataset.parts()]
        longest = tokenizer.response_limit + max(len(tokenizer.prompt(problem)) for part in largest for problem in part)
    except InputError:
        raise
    except Exception as error:  # Transformers and a chat template can raise anything.
        reason = str(error).strip().partition("\n")[0]
        if not trusted and any(b'"auto_map"' in file.read_bytes() for file in model_folder.glob("*config.json")):
            reason += " The model comes with its own code. If you trust that code, set model.trust_remote_code=true."
        raise InputError(f"transformers cannot use {config.model.path} as a causal LM: {reason}") from None
    notes = overlong_notes(fitted.metrics(), config.data.overlong)
    floats = parameters * config.stored_floats(3) // config.train.ranks
    if config.train.device == "cuda":
        return 4 * PROCESS_BYTES + 4 * int(2 * parameters + floats * config.train.offload), notes
    text_config = architecture.get_text_config()
    hidden_per_token = getattr(text_config, "hidden_size", 1024) * getattr(text_config, "num_hidden_layers", 24)
    floats += 2 * parameters if needs_process_group(config) or config.samples_from_a_copy else 0
    # Activations, logits and the KV cache.
    floats += max(config.train.micro_tokens, longest) * (32 * hidden_per_token + 4 * text_config.vocab_size)
    floats += config.rollout.batch_size * longest * 2 * hidden_per_token
    return PROCESS_BYTES + 4 * int(floats), notes


def check_rewards(rewards: list[Reward]) -> None:
    for reward in rewards:
        if (key := reward.model_dump_json(exclude={"name", "weight"})) in _checked:
            continue
        if isinstance(reward, ModelReward):
            reward_model.check(reward)
        elif isinstance(reward, FunctionReward):
            with closing(RewardProcess(reward)) as process:
                process.start()
        _checked.add(key)


def _check_weight_files(folder: Path) -> None:
    """Open each weight file to read its header, which fails if the file is truncated or is a Git LFS pointer."""
    present, index = {file.name for file in folder.glob("model*.safetensors")}, folder / "model.safetensors.index.json"
    shards = set(json.loads(index.read_bytes())["weight_map"].values()) if present and index.is_file() else set()
    for name in shards | present:
        with safe_open(folder / name, "pt"):
            pass
