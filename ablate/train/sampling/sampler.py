"""Sampling with a KV cache, on any transformers causal LM."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from ablate.train import models
from ablate.train.sampling import tracing
from ablate.train.sampling.decoder import Decoder
from ablate.train.types import Completion, DivergedError, Request, Sampling, TokenIds

Ids = NDArray[np.int64]


class TorchSampler:
    """Does not use `generate`, which would apply the checkpoint's generation config and share one random stream."""

    renormalises = False
    largest_gap = math.inf  # Its weights are the learner's own, or plain copies.

    def __init__(
        self, model: PreTrainedModel, stop_ids: Iterable[int], *, batch_size: int = 128, precision: str = "fp32"
    ) -> None:
        self._model = model
        self._stop_ids = np.array(sorted(stop_ids), np.int64)
        self._batch_size = batch_size
        self._precision = precision

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        rows = [(request.prompt, seed) for request in requests for seed in request.seeds]
        order = sorted(range(len(rows)), key=lambda row: len(rows[row][0]))  # Like lengths need little padding.
        done: dict[int, Completion] = {}
        for start in range(0, len(order), self._batch_size):
            chunk = order[start : start + self._batch_size]
            with torch.inference_mode(), models.compute_in(self._precision, self._model.device):
                done.update(zip(chunk, self._generate([rows[row] for row in chunk], sampling), strict=True))
        completions = (done[row] for row in range(len(rows)))
        return [[next(completions) for _ in request.seeds] for request in requests]

    def rest(self) -> None:
        """Nothing to give up: the KV cache lives only while sampling."""

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        own = dict(self._model.named_parameters())
        for name, weight in weights:
            if own[name] is not weight:  # Beside the learner, the sampler shares its module.
                own[name].detach().copy_(weight.detach())

    @cached_property
    def _traced(self) -> tracing.Step | None:
        return tracing.trace_step(self._model) if self._precision == "fp32" else None

    def _generate(self, rows: list[tuple[TokenIds, int]], sampling: Sampling) -> list[Completion]:
        """Rows that have drawn the same tokens so far share one sequence in the decoder."""
        device = self._model.device
        # Each row draws from its own stream, so a sample does not depend on what shares its batch.
        uniforms = np.stack([np.random.default_rng(seed).random(sampling.max_tokens) for _, seed in rows], 1)
        ids, values = np.zeros(uniforms.shape, np.int64), np.zeros((2, *uniforms.shape), np.float32)
        lengths, live = np.zeros(len(rows), np.int64), np.arange(len(rows))
        prompts = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompt for prompt, _ in rows))}
        slots = np.array([prompts[prompt] for prompt, _ in rows])
        decoder = Decoder(self._model, self._traced, list(prompts), len(rows), sampling.max_tokens)
        for position in range(sampling.max_tokens):
            own, draws = (torch.from_numpy(each).to(device) for each in (slots, uniforms[position, live]))
            tokens, *found = (each.cpu().numpy() for each in choose(decoder.logits, draws, sampling, own))
            ids[position, live], values[:, position, live], lengths[live] = tokens, found, position + 1
            going = (tokens[:, None] != self._stop_ids).all(1)
            if not len(live := live[going]) or position + 1 == sampling.max_tokens:
                break
            slots, parents, tokens = _branch(slots[going], tokens[going])
            is_in_place = len(parents) == len(decoder.logits) and (parents == np.arange(len(parents))).all()
            decoder.advance(
                None if is_in_place else torch.from_numpy(parents).to(device), torch.from_numpy(tokens).to(device)
            )
        unfinished = set(live.tolist())
        tables: list[Any] = [lengths, ids.T, values[0].T, values[1].T]
        columns = zip(*(table.tolist() for table in tables), strict=True)
        return [
            Completion(tuple(own[:length]), tuple(logp[:length]), row in unfinished, tuple(entropy[:length]))
            for row, (length, own, logp, entropy) in enumerate(columns)
        ]


def choose(logits: Tensor, uniforms: Tensor, sampling: Sampling, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A token for each draw, by inverting the distribution in its one of `rows`. Also its logp and the entropy.

    Both are over the whole vocabulary.
    """
    logp = (logits.float() / (sampling.temperature or 1.0)).log_softmax(-1)
    probabilities, candidates = logp.exp(), None
    entropy = -(probabilities * logp.clamp(min=-1e4)).sum(-1)
    if math.isnan(entropy.sum()):
        raise DivergedError("the model's logits are not finite")
    if sampling.temperature == 0:
        tokens = logp.argmax(-1)[rows]
        return tokens, logp[rows, tokens], entropy[rows]
    if sampling.top_k or sampling.top_p < 1:
        probabilities, candidates = probabilities.topk(min(sampling.top_k or logp.shape[1], logp.shape[1]))
    # In fp32 a long sum would skip the rarest tokens.
    cumulative = probabilities.cumsum(-1, dtype=torch.float64).index_select(0, rows)
    total = cumulative[:, -1:]
    if sampling.top_p < 1:
        total = cumulative.gather(1, torch.searchsorted(cumulative, sampling.top_p * total))
    picks = torch.searchsorted(cumulative, uniforms[:, None] * total, right=True)[:, 0].clamp(
        max=cumulative.shape[1] - 1
    )
    tokens = picks if candidates is None else candidates[rows, picks]
    return tokens, logp[rows, tokens], entropy[rows]


def _branch(slots: Ids, tokens: Ids) -> tuple[Ids, Ids, Ids]:
    """Each row's new slot, and each new slot's parent and token. Most stay where they are, which spares a copy."""
    distinct, inverse = np.unique(slots << 32 | tokens, return_inverse=True)
    parents = distinct >> 32
    stays = parents < len(distinct)
    stays[1:] &= parents[1:] != parents[:-1]
    is_free = np.ones(len(distinct), bool)
    is_free[parents[stays]] = False
    places = parents.copy()
    places[~stays] = is_free.nonzero()[0]
    placed = distinct[places.argsort()]
    return places[inverse], placed >> 32, placed & 0xFFFFFFFF
