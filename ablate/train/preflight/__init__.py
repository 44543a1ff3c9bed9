"""Checks that need transformers. They run once, before any run starts."""

from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from ablate import processes
from ablate.config import RunConfig
from ablate.errors import InputError
from ablate.records.metrics import overlong_notes
from ablate.tasks.dataset import Dataset
from ablate.train import models
from ablate.train.learning.lora import Adapter
from ablate.train.preflight.model import check_model, check_weight_files
from ablate.train.preflight.rewards import try_rewards
from ablate.train.preflight.tricks import try_tricks
from ablate.train.rollouts.prompts import fit
from ablate.train.rollouts.tokenizer import Tokenizer

PROCESS_BYTES = 600 * 2**20
PROMPTS_CHECKED = 64
_checked: set[str] = set()


def preflight(
    config: RunConfig, model_folder: Path, dataset: Dataset, *, compare_model: bool = True
) -> tuple[int, list[str]]:
    """Raise an `InputError` if the model, a reward or a plug-in cannot run on this data.

    Returns a rough upper bound on one rank's RAM, in bytes, and notes about the prompts.
    """
    trusted = config.model.trust_remote_code
    try:
        check_weight_files(model_folder)
        architecture = models.load_config(model_folder, trusted=trusted)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(architecture, trust_remote_code=trusted)
            parameters = model.num_parameters()
            if config.lora.rank:
                Adapter(model, config.lora)
        tokenizer = Tokenizer(model_folder, config)
        fitted = fit(dataset, tokenizer)
        largest = [part.take(part.facts["bytes"].argsort()[-PROMPTS_CHECKED:]) for part in fitted.dataset.parts()]
        longest = tokenizer.response_limit + max(len(tokenizer.prompt(problem)) for part in largest for problem in part)
        if compare_model and str(model_folder) not in _checked:
            # In a child process, so that this one keeps neither the weights nor any state that they leave behind.
            processes.call_in_child(partial(check_model, model_folder, parameters, trusted=trusted))
            _checked.add(str(model_folder))
    except InputError:
        raise
    except Exception as error:  # Transformers and a chat template can raise anything.
        reason = str(error).strip().partition("\n")[0]
        if not trusted and any(b'"auto_map"' in file.read_bytes() for file in model_folder.glob("*config.json")):
            reason += " The model comes with its own code. If you trust that code, set model.trust_remote_code=true."
        raise InputError(f"transformers cannot use {config.model.path} as a causal LM: {reason}") from None
    for phase in config.phases():
        try_rewards(phase, fitted.dataset, tokenizer)
        if phase.plugins:
            processes.call_in_child(partial(try_tricks, phase))
    notes = overlong_notes(fitted.metrics(), config.data.overlong) + _tokenizer_notes(config, tokenizer)
    floats = parameters * config.stored_floats(3) // config.train.ranks
    if config.train.device == "cuda":
        return 4 * PROCESS_BYTES + 4 * int(2 * parameters + floats * config.train.offload), notes
    text_config = architecture.get_text_config()
    hidden_per_token = getattr(text_config, "hidden_size", 1024) * getattr(text_config, "num_hidden_layers", 24)
    floats += 2 * parameters if config.needs_process_group or config.samples_from_a_copy else 0
    # Activations, logits and the KV cache.
    floats += max(config.train.micro_tokens, longest) * (32 * hidden_per_token + 4 * text_config.vocab_size)
    floats += config.rollout.batch_size * longest * 2 * hidden_per_token
    return PROCESS_BYTES + 4 * int(floats), notes


def _tokenizer_notes(config: RunConfig, tokenizer: Tokenizer) -> list[str]:
    notes = [f"Responses stop at {tokenizer.turn_end}, which ends a turn in the chat template."] * bool(
        tokenizer.turn_end
    )
    users_text = repr((config.data.system, config.data.template, config.rewards, config.eval.rewards)).replace("\\", "")
    return notes + [
        f"{token} is a special token of this model, so it is removed from the text that rewards get."
        for token, id_ in tokenizer.hidden_tokens.items()
        if token in users_text and id_ not in tokenizer.eos_ids
    ]
