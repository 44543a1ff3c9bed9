"""The sequences that a sampler is extending, and their KV cache."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer

from ablate.train import models
from ablate.train.sampling import tracing
from ablate.train.types import TokenIds

TOKENS_AHEAD = 256


class Decoder:
    """Left-padded sequences, their cache, and the logits of their next tokens."""

    def __init__(
        self,
        model: PreTrainedModel,
        traced: tracing.Step | None,
        prompts: list[TokenIds],
        most_rows: int,
        most_tokens: int,
    ) -> None:
        self._model, self._traced = model, traced
        self._weights = tracing.weights(model) if traced else ()
        self._cache_argument = models.cache_argument(model)
        self._cache: Any = None
        rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
        self._unread = pad_sequence(rows, batch_first=True, padding_side="left")
        self._length = self._unread.shape[1]
        self._padding = torch.tensor([[self._length - len(row)] for row in rows], device=model.device)
        self._is_padded = len(set(map(len, prompts))) > 1
        self._places = torch.arange(self._length + most_tokens, device=model.device)
        self.logits = self._forward()
        layers = getattr(self._cache, "layers", [])
        for index, layer in enumerate(layers):
            if type(layer) is DynamicLayer and layer.get_seq_length():  # Windows and recurrent states keep their own.
                layers[index] = _RoomyLayer(layer, most_rows, len(self._places))

    def advance(self, parents: Tensor | None, tokens: Tensor) -> None:
        """Row i becomes the row `parents[i]` and `tokens[i]`. None leaves the rows in place."""
        if parents is not None:
            self._padding = self._padding[parents]
            if self._cache is None:
                self._unread = self._unread[parents]
            else:
                self._cache.reorder_cache(parents)
        self._unread = torch.cat([self._unread, tokens[:, None]], 1) if self._cache is None else tokens[:, None]
        self._length += 1
        self.logits = self._replay(self._traced) if self._traced else self._forward()

    def _replay(self, traced: tracing.Step) -> Tensor:
        held = tuple(each for layer in self._cache.layers for each in layer.lengthen())
        mask = (self._places[: self._length] >= self._padding)[:, None, None]
        return traced(self._weights, self._unread, self._length - 1 - self._padding, mask, held)

    def _forward(self) -> Tensor:
        unread = self._places[self._length - self._unread.shape[1] : self._length]
        # A recurrent state holds no padding to mask once the prompt is read.
        masked = unread if self._cache_argument == "cache_params" else self._places[: self._length]
        output = models.forward(
            self._model,
            self._unread,
            attention_mask=(masked >= self._padding).long() if self._is_padded else None,
            position_ids=(unread - self._padding).clamp(min=0),
            use_cache=self._cache_argument is not None,
            logits_to_keep=1,
            **({self._cache_argument: self._cache} if self._cache_argument else {}),
        )
        self._cache = getattr(output, self._cache_argument) if self._cache_argument else None
        logits: Tensor = output.logits[:, -1]
        return logits


class _RoomyLayer(DynamicLayer):
    """Has room for tokens and rows to come, where transformers' own layer copies all that it holds for each."""

    def __init__(self, filled: Any, most_rows: int, most_tokens: int) -> None:
        vars(self).update(vars(filled))
        self._most_rows, self._most_tokens = most_rows, most_tokens
        self._rows, self._length = len(filled.keys), filled.get_seq_length()
        self._stores: list[Tensor] = [filled.keys, filled.values]
        self._grow(most_rows)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.lengthen()
        keys[:, :, -1:], values[:, :, -1:] = key_states, value_states
        return keys, values

    def lengthen(self) -> tuple[Tensor, Tensor]:
        """The keys and values, with one more place to fill."""
        if self._length == self._stores[0].shape[2]:
            self._grow(self._rows)
        self._length += 1
        return self._show()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if len(beam_idx) > len(self._stores[0]):
            self._grow(self._most_rows)
        moved = (beam_idx != torch.arange(len(beam_idx), device=beam_idx.device)).nonzero()[:, 0]
        for store in self._stores:
            filled = store[:, :, : self._length]
            filled.index_copy_(0, moved, filled.index_select(0, beam_idx[moved]))
        self._rows = len(beam_idx)
        self._show()

    def _grow(self, rows: int) -> None:
        room = min(self._length + TOKENS_AHEAD, self._most_tokens)
        for index, old in enumerate(self._stores):
            self._stores[index] = old.new_empty(rows, old.shape[1], room, old.shape[3])
            self._stores[index][: self._rows, :, : self._length] = old[: self._rows, :, : self._length]
        self._show()

    def _show(self) -> tuple[Tensor, Tensor]:
        keys, values = self.keys, self.values = [store[: self._rows, :, : self._length] for store in self._stores]
        return keys, values
