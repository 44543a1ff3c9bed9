"""Build the lab's models by supervised training on demonstrations of the puzzle."""

import math
from pathlib import Path
from random import Random
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from ablate.seeds import derive_seed
from ablate.tasks import puzzle

END, PAD, UNKNOWN = "<eos>", "<pad>", "<unk>"
VOCABULARY = {word: index for index, word in enumerate((*puzzle.WORDS, END, PAD, UNKNOWN))}
HEAD_SIZE = 32  # The smallest head size that vLLM's attention accepts.
LAYERS_AND_WIDTH = {"small": (2, 64), "large": (3, 96)}
PUZZLE_SIZES = (3, 4, 5, 6)
MAX_ATTEMPTS = 4
GIVE_UP_CHANCE = 0.3
BATCH_SIZE = 32
WARMUP_STEPS = 50
IGNORED_LABEL = -100
# An aligned model is its base model, trained further on demonstrations that end correctly.
STEPS_AND_LR = {"base": (2000, 8e-3), "aligned": (400, 2e-3)}
# With only the usual number of steps, this model still miscopies the numbers of a longer puzzle.
EXTRA_STEPS = {"neox-small-base": 2000}


def build_family(family: str, folder: Path, *, fraction: float = 1.0) -> None:
    """Write `<family>-base` and `<family>-aligned` under `folder`. `fraction` scales the training steps."""
    torch.set_num_threads(1)  # The thread count changes rounding, and so the weights.
    torch.manual_seed(derive_seed("lab", family))
    model = _untrained_model(*family.split("-"))
    for kind, (steps, lr) in STEPS_AND_LR.items():
        rng = Random(derive_seed("lab", family, kind))
        steps += EXTRA_STEPS.get(f"{family}-{kind}", 0)
        _train_on_demonstrations(model, rng, math.ceil(steps * fraction), lr, correct_only=kind == "aligned")
        model.save_pretrained(folder / f"{family}-{kind}")
        _tokenizer().save_pretrained(folder / f"{family}-{kind}")


def demonstration(rng: Random, *, correct_only: bool) -> tuple[str, str]:
    """Return a training question and a response that guesses signs until it succeeds or gives up."""
    size = rng.choice(PUZZLE_SIZES)
    while (problem := puzzle.draw(rng, size)).split != "train":
        pass
    while True:
        attempts = [puzzle.random_attempt(rng, puzzle.numbers_of(problem))]
        while attempts[-1][-1] != "0" and len(attempts) < MAX_ATTEMPTS and rng.random() >= GIVE_UP_CHANCE:
            attempts.append(puzzle.random_attempt(rng, puzzle.numbers_of(problem)))
        if attempts[-1][-1] == "0" or not correct_only:
            return problem.question, " ; ".join(" ".join(attempt) for attempt in attempts)


def _untrained_model(architecture: str, scale: str) -> PreTrainedModel:
    layers, width = LAYERS_AND_WIDTH[scale]
    heads = width // HEAD_SIZE
    rope = {"rope_type": "default", "rope_theta": 100.0}  # Suits sequences of about 50 tokens.
    architecture_options: dict[str, dict[str, Any]] = {
        "qwen3": {
            "model_type": "qwen3",
            "intermediate_size": 2 * width,
            "num_key_value_heads": heads,
            "head_dim": HEAD_SIZE,
            "tie_word_embeddings": True,
            "rope_parameters": rope,
        },
        "neox": {
            "model_type": "gpt_neox",
            "intermediate_size": 3 * width,
            "tie_word_embeddings": False,
            "rope_parameters": {**rope, "partial_rotary_factor": 0.5},
        },
    }
    config = AutoConfig.for_model(
        vocab_size=len(VOCABULARY),
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=1024,
        initializer_range=0.1,  # With the usual 0.02, models this narrow often fail to learn the sums.
        bos_token_id=None,
        eos_token_id=VOCABULARY[END],
        pad_token_id=VOCABULARY[PAD],
        **architecture_options[architecture],
    )
    model: PreTrainedModel = AutoModelForCausalLM.from_config(config)
    return model


def _tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, unk_token=UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, pad_token=PAD, unk_token=UNKNOWN, clean_up_tokenization_spaces=False
    )


def _train_on_demonstrations(model: PreTrainedModel, rng: Random, steps: int, lr: float, *, correct_only: bool) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * min((step + 1) / WARMUP_STEPS, 1.0, 2 * (1 - step / steps))
        ids, labels = _encode([demonstration(rng, correct_only=correct_only) for _ in range(BATCH_SIZE)])
        model(input_ids=ids, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _encode(examples: list[tuple[str, str]]) -> tuple[torch.Tensor, torch.Tensor]:
    rows = [torch.tensor([VOCABULARY[word] for word in f"{q} {response} {END}".split()]) for q, response in examples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=VOCABULARY[PAD])
    prompt_lengths = torch.tensor([len(question.split()) for question, _ in examples])
    in_prompt = torch.arange(ids.shape[1]) < prompt_lengths[:, None]
    return ids, ids.masked_fill(in_prompt | (ids == VOCABULARY[PAD]), IGNORED_LABEL)
