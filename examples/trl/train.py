"""An ordinary TRL script, which knows nothing of ablate. Every field of GRPOConfig is a flag."""

import re
from dataclasses import dataclass

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, TrlParser


@dataclass
class Task:
    model: str
    train_file: str
    eval_file: str


def correct(completions, answer, **_):
    """1 if the last number in the completion is the row's answer."""
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    last_numbers = [re.findall(r"-?\d+", text.replace(",", ""))[-1:] for text in texts]
    return [float(number == [str(expected)]) for number, expected in zip(last_numbers, answer, strict=True)]


task, config = TrlParser((Task, GRPOConfig)).parse_args_and_config()
train_set, eval_set = Dataset.from_json(task.train_file), Dataset.from_json(task.eval_file)
trainer = GRPOTrainer(task.model, correct, config, train_set, eval_set)
trainer.train()
trainer.save_state()  # Writes trainer_state.json, which has every logged metric.
