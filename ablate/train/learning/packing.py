"""Lays sequences out for one forward pass: a row for each, or packed as trees of their shared beginnings."""

import math
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ablate.train.types import TokenIds

Line = list[tuple[int, int]]
"""The sequences in one line of the input, each with how many tokens it shares with the one before."""


class Tokens:
    """With `line_tokens`, sequences are packed into lines of about that length, and a shared beginning is there once.

    A mask then lets each token see only its own sequence. Otherwise each has a line, padded on the right, where a
    causal model never looks.
    """

    def __init__(
        self, prompts: Sequence[TokenIds], responses: Sequence[TokenIds], device: torch.device, line_tokens: int = 0
    ) -> None:
        sequences = [prompt + response[:-1] for prompt, response in zip(prompts, responses, strict=True)]
        lines = _packed(sequences, line_tokens) if line_tokens else [[(row, 0)] for row in range(len(sequences))]
        length = max(sum(len(sequences[row]) - shared for row, shared in line) for line in lines)
        ids, positions = np.zeros((2, len(lines), length), np.int64)
        places = np.arange(length)
        ends = np.tile(places + 1, (len(lines), 1))  # A token is seen by those from itself up to its end.
        predicting: list[Any] = [None] * len(sequences)
        for number, line in enumerate(lines):
            path, used = places[:0], 0
            for row, shared in line:
                own = slice(used, used := used + len(sequences[row]) - shared)
                ids[number, own], positions[number, own] = sequences[row][shared:], places[shared : len(sequences[row])]
                path = np.concatenate([path[:shared], places[own]])
                ends[number, path] = used
                predicting[row] = path[len(prompts[row]) - 1 :] + number * length
        self.ids = torch.from_numpy(ids).to(device)
        self.arguments: dict[str, Tensor] = {}
        if line_tokens:
            place, end = torch.from_numpy(places).to(device), torch.from_numpy(ends).to(device)
            seen = (place <= place[:, None]) & (place[:, None] < end[:, None, None])
            # Added to the scores, which every kind of attention takes. The value is finite in bf16 too.
            self.arguments = {
                "attention_mask": torch.where(seen, 0.0, -1e30),
                "position_ids": torch.from_numpy(positions).to(device),
            }
        self._predicting = torch.from_numpy(np.concatenate(predicting)).to(device)
        self.targets = torch.from_numpy(np.fromiter(chain.from_iterable(responses), np.int64)).to(device)
        self.mask = length_mask(responses).to(device)
        self.width = self.mask.shape[1]

    def gather(self, states: Tensor) -> Tensor:
        """[lines, length, ...] -> [response tokens, ...]: the state that predicts each."""
        return states.flatten(0, 1).index_select(0, self._predicting)

    def spread(self, values: Tensor) -> Tensor:
        """[response tokens] -> [B, T]."""
        return values.new_zeros(self.mask.shape).masked_scatter(self.mask, values)


def length_mask(rows: Sequence[Sequence[Any]]) -> Tensor:
    lengths = np.fromiter(map(len, rows), np.int64)
    return torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])


def padded(rows: Sequence[Sequence[float]], dtype: type) -> Tensor:
    """[B, T], with 0 beyond each row's end."""
    mask = length_mask(rows).numpy()
    table: Any = np.zeros(mask.shape, dtype)
    table[mask] = np.fromiter(chain.from_iterable(rows), dtype)
    return torch.from_numpy(table)


def _packed(sequences: list[TokenIds], line_tokens: int) -> list[Line]:
    """In sorted order, each sequence shares the most with the one before. Lines come out about equally full."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    shares = [0, *(_shared(sequences[first], sequences[second]) for first, second in pairwise(order))]
    total = sum(map(len, sequences)) - sum(shares)
    count = math.ceil(total / line_tokens)
    capacity = max(total / count, *map(len, sequences))
    while True:
        lines: list[Line] = []
        used = math.inf
        for row, shared in zip(order, shares, strict=True):
            if (used := used + len(sequences[row]) - shared) <= capacity:
                lines[-1].append((row, shared))
            else:
                lines.append([(row, 0)])
                used = len(sequences[row])
        if len(lines) <= count or capacity >= 2 * line_tokens:
            return lines
        capacity = min(capacity * 1.05, 2 * line_tokens)


def _shared(first: TokenIds, second: TokenIds) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
