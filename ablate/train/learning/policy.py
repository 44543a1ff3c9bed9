"""Log-probabilities and entropy of response tokens, a chunk of logits at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ablate.train import models
from ablate.train.learning.head import SharedHead
from ablate.train.learning.packing import Tokens
from ablate.train.types import Sampling

CHUNK_LOGITS = 2**24
LONGEST_LINE = 1024  # A mask grows with the square of a line, and keeps a GPU from its fastest attention.
WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "max_position_embeddings")
PROBE = [(1, 2), (1, 2), (3,)], [(4, 5, 6, 7), (4, 8, 9), (2, 1, 3)]


class Policy(nn.Module):
    """A causal LM whose output head sees only response positions, so [B, T, vocabulary] logits never exist."""

    def __init__(self, model: PreTrainedModel, temperature: float, precision: str) -> None:
        super().__init__()
        self.model = model
        self._temperature = temperature
        self._precision = precision
        self._rows = max(1, CHUNK_LOGITS // model.config.get_text_config().vocab_size)
        self._splits_at_head = True
        self._splits_at_head = self._head_gives_the_logits()
        config = model.config.get_text_config()
        windows = [size for name in WINDOWS if type(size := getattr(config, name, None)) is int and size > 0]
        # A line may come out twice as long as was asked, and a mask of ours would override a window.
        self._longest_line = min([LONGEST_LINE, *(size // 2 for size in windows)]) if self._packs_exactly() else 0
        self._width = getattr(config, "hidden_size", 0)

    def line_tokens(self, longest: int) -> int:
        """For `Tokens`, given the longest sequence. Up to the model's width, attention costs little beside the rest."""
        return min(max(longest, self._width), self._longest_line) if longest <= self._longest_line else 0

    def forward(
        self,
        tokens: Tokens,
        *,
        entropy: bool = False,
        reference: tuple[Callable[[Tensor], Tensor], Tensor] | None = None,
        cut: Sampling | None = None,
    ) -> dict[str, Tensor]:
        """[B, T] `logp`, and if asked `entropy`, `ref_kl` and `cut_logp`.

        `reference` holds the reference's `distribution` and `features`.
        """
        features = tokens.gather(self._features(tokens.ids, **tokens.arguments))
        # With several chunks, each one's logits are made again in the backward pass and not kept until then.
        recompute = torch.is_grad_enabled() and len(features) > self._rows
        layer = self.model.get_output_embeddings()
        is_shared = recompute and self._splits_at_head and type(layer) is nn.Linear and layer.weight.requires_grad
        head = SharedHead(layer, self._precision) if is_shared else None

        def reduce(own: Tensor, rows: slice) -> dict[str, Tensor]:
            logp = self.distribution(own, head)
            values = {"logp": logp.gather(1, tokens.targets[rows, None])[:, 0]}
            if entropy:
                values["entropy"] = -(logp.exp() * _finite(logp)).sum(-1)
            if reference:
                gap = _finite(logp) - _finite(reference[0](reference[1][rows]))
                values["ref_kl"] = (logp.exp() * gap).sum(-1)
            if cut:
                values["cut_logp"] = values["logp"] - _kept_mass(logp, cut).log()
            return values

        chunks = []
        for index, own in enumerate(features.split(self._rows)):
            rows = slice(index * self._rows, (index + 1) * self._rows)
            chunks.append(checkpoint(reduce, own, rows, use_reentrant=False) if recompute else reduce(own, rows))
        return {name: tokens.spread(torch.cat([chunk[name] for chunk in chunks])) for name in chunks[0]}

    def features(self, tokens: Tokens) -> Tensor:
        """What `distribution` takes, for each response token."""
        return tokens.gather(self._features(tokens.ids, **tokens.arguments))

    def distribution(self, features: Tensor, head: SharedHead | None = None) -> Tensor:
        """Log-probabilities over the whole vocabulary at the sampling temperature."""
        with models.compute_in(self._precision, features.device):
            logits = self._head(features, head) if self._splits_at_head else features
        return (logits.float() if self._temperature == 1 else logits.float() / self._temperature).log_softmax(-1)

    def _features(self, ids: Tensor, **arguments: Tensor) -> Tensor:
        """The output head's input, or the logits of a model that cannot be split there."""
        captured: list[Tensor] = []

        def capture(_: nn.Module, given: tuple[Tensor, ...]) -> Tensor:
            captured.append(given[0])
            return given[0][:, :1]

        with models.compute_in(self._precision, ids.device):
            if not self._splits_at_head:
                logits: Tensor = models.forward(self.model, ids, use_cache=False, **arguments).logits
                return logits
            with self.model.get_output_embeddings().register_forward_pre_hook(capture):
                models.forward(self.model, ids, use_cache=False, **arguments)
        return captured[0]

    def _head(self, features: Tensor, head: SharedHead | None = None) -> Tensor:
        """The output layer, and the ways in which known architectures go on from it."""
        config: Any = self.model.config.get_text_config()
        logits: Tensor = (head or self.model.get_output_embeddings())(features)
        if scale := getattr(config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits

    @torch.no_grad()
    def _head_gives_the_logits(self) -> bool:
        """An architecture that does something else after its output layer gets whole logits: slower, but right."""
        ids = torch.arange(1, 5, device=self.model.device)[None]
        with models.compute_in(self._precision, ids.device):
            expected = models.forward(self.model, ids, use_cache=False).logits.float()
            try:
                return torch.equal(self._head(self._features(ids)).float(), expected)
            except (AttributeError, IndexError, RuntimeError):  # It has no output layer, or does not call it.
                return False

    @torch.no_grad()
    def _packs_exactly(self) -> bool:
        """Not where tokens meet outside attention, as in a recurrent layer, or where the model places them itself."""

        def logits(line_tokens: int) -> Tensor:
            tokens = Tokens(*PROBE, self.model.device, line_tokens)
            return tokens.gather(models.forward(self.model, tokens.ids, use_cache=False, **tokens.arguments).logits)

        expected = logits(0)
        try:
            return bool((logits(64) - expected).abs().max() <= 1e-4 * expected.std())
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):  # It takes no such mask.
            return False


def _kept_mass(logp: Tensor, cut: Sampling) -> Tensor:
    """The probability of the tokens that top-k and then top-p leave."""
    cumulative = logp.exp().topk(min(cut.top_k or logp.shape[1], logp.shape[1])).values.cumsum(-1)
    return cumulative.gather(1, torch.searchsorted(cumulative, cut.top_p * cumulative[:, -1:]))[:, 0]


def _finite(logp: Tensor) -> Tensor:
    """Some models rule a token out with -inf, and 0 x inf is NaN."""
    return logp.clamp(min=-1e4)
