"""Sampling with vLLM, in the learner's own process. This is the one module that imports vLLM."""

import importlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from ablate.config import RunConfig
from ablate.train.distributed import World
from ablate.train.types import Completion, DivergedError, Request, Sampling, StaleWeightsError

LARGEST_FP32_GAP = 1e-3  # A thousand times what rounding gives. In bf16 no limit would tell the two apart.
# Unless the user has set them. The last two are read by CPU builds only.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


class VllmSampler:
    renormalises = True

    def __init__(
        self,
        folder: Path,
        model: PreTrainedModel,
        stop_ids: Iterable[int],
        config: RunConfig,
        world: World,
        context: int,
    ) -> None:
        """`model` is the learner's, and must still hold the weights that are in `folder`."""
        os.environ.update({**ENVIRONMENT, **os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
        import vllm

        self._vllm = vllm
        self._model = model
        self._stop_ids = sorted(stop_ids)
        self._world = world
        self._dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
        self.largest_gap = LARGEST_FP32_GAP if self._dtype == torch.float32 else math.inf
        self._can_sleep = config.train.device == "cuda"
        self._asleep = False
        self._checked: set[str] | None = None
        gpu_options = {
            "enable_sleep_mode": True,
            "gpu_memory_utilization": config.rollout.gpu_memory,
            "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
        }
        with _own_shared_memory() if world.tensor_parallel > 1 and not self._can_sleep else nullcontext():
            self._engine = vllm.LLM(
                str(folder),
                dtype=str(self._dtype).removeprefix("torch."),
                distributed_executor_backend="external_launcher",
                tensor_parallel_size=world.tensor_parallel,
                disable_custom_all_reduce=True,  # Like the other all-reduce shortcuts, it must see the others' GPUs.
                max_model_len=context,
                max_num_seqs=config.rollout.batch_size,
                generation_config="vllm",
                logprobs_mode="processed_logprobs",  # The raw ones leave the temperature out.
                enable_prefix_caching=True,
                skip_tokenizer_init=True,
                trust_remote_code=config.model.trust_remote_code,
                seed=0,
                **(gpu_options if self._can_sleep else {"enforce_eager": True}),
            )
        # Where vLLM runs a model through transformers, it patches classes that the learner's model has too.
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                setattr(type(module), "do_not_compile", True)  # noqa: B010 (mypy knows no such attribute.)

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        if self._asleep:
            self._engine.wake_up()
            self._asleep = False
        # One request a sample: with n > 1 vLLM would use seed + index, and the prefix cache shares the prompt anyway.
        rows = [(request.prompt, seed) for request in requests for seed in request.seeds]
        prompts = [{"prompt_token_ids": list(prompt)} for prompt, _ in rows]
        settings = [self._settings(sampling, seed) for _, seed in rows]
        outputs = self._engine.generate(prompts, settings, use_tqdm=False) if rows else []
        completions = (self._completion(output.outputs[0]) for output in outputs)
        return [[next(completions) for _ in request.seeds] for request in requests]

    def rest(self) -> None:
        if self._can_sleep and not self._asleep:
            self._engine.sleep(level=1)
            self._asleep = True

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        if self._asleep:
            torch.cuda.empty_cache()
            self._engine.wake_up(tags=["weights"])
        sent: set[int] = set()
        self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": self._outgoing(weights, sent)})
        self._engine.apply_model(_refresh_tied_head)
        if not self._engine.reset_prefix_cache():
            raise StaleWeightsError("vLLM did not drop the prefix cache that the old weights made.")
        self._check_arrival(sent)
        if self._asleep:
            torch.cuda.empty_cache()
            self._engine.wake_up(tags=["kv_cache"])
            self._asleep = False

    def _outgoing(self, weights: Iterable[tuple[str, Tensor]], sent: set[int]) -> Iterator[tuple[str, Tensor]]:
        """As a checkpoint names them. `sent` gets the checksums of each, whole and as this rank's slice."""
        parts = self._world.tensor_parallel
        for own_name, weight in weights:
            cast = weight.detach().to(self._dtype, copy=True)  # vLLM may keep or rearrange what it is given.
            for name, tensor in revert_weight_conversion(self._model, {own_name: cast}).items():
                dimensions = range(tensor.ndim if parts > 1 else 0)
                slices = [tensor.tensor_split(parts, dimension)[self._world.rank % parts] for dimension in dimensions]
                sent.update(map(_checksum, (tensor, *slices)))
                yield name, tensor

    def _check_arrival(self, sent: set[int]) -> None:
        """Compare bits, because in bf16 one update changes log-probabilities by less than rounding does."""
        (held,) = self._engine.apply_model(lambda model: {n: _checksum(w) for n, w in model.named_parameters()})
        matching = {name for name, checksum in held.items() if checksum and checksum in sent}  # vLLM has its own names.
        if self._checked is None:
            self._checked = matching  # The first load repeats the checkpoint. The others vLLM fuses or repacks.
        if not self._checked:
            raise StaleWeightsError("none of vLLM's weights can be checked for this model. Use rollout.engine=torch.")
        if stale := sorted(self._checked - matching):
            raise StaleWeightsError(
                f"the new weights did not reach vLLM: {len(stale)} of the {len(self._checked)} tensors that can be "
                f"checked differ from the learner's, among them {stale[0]}."
            )

    def _settings(self, sampling: Sampling, seed: int) -> Any:
        return self._vllm.SamplingParams(
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_k=sampling.top_k or 0,
            top_p=sampling.top_p,
            seed=seed,
            stop_token_ids=self._stop_ids,
            logprobs=0,
            detokenize=False,
        )

    def _completion(self, output: Any) -> Completion:
        ids = tuple(output.token_ids)
        logp = tuple(choices[id_].logprob for id_, choices in zip(ids, output.logprobs, strict=True))
        if not math.isfinite(sum(logp)):
            raise DivergedError("the model's logits are not finite")
        return Completion(ids, logp, truncated=ids[-1] not in self._stop_ids)


def _refresh_tied_head(model: Any) -> None:
    """A reload skips an output head that is tied to the embeddings, and CPU builds keep a repacked copy of it."""
    head = getattr(model, "lm_head", None)
    if (
        head is not None
        and sum(weight is head.weight for _, weight in model.named_parameters(remove_duplicate=False)) > 1
    ):
        head.quant_method.process_weights_after_loading(head)


def _checksum(tensor: Tensor) -> int:
    """The sum of the bit patterns. It is exact, and blind to order and to padding with zeros."""
    bits = tensor.detach().reshape(-1).view({2: torch.int16, 4: torch.int32}.get(tensor.element_size(), torch.int8))
    return sum(int(part.sum()) for part in bits.split(2**25))  # The sum makes an int64 copy, so it goes in parts.


@contextmanager
def _own_shared_memory() -> Iterator[None]:
    """On a CPU, vLLM gives every run's segments the same names and leaves them behind, which fails the next run."""
    communicators = importlib.import_module("vllm.distributed.device_communicators.cpu_communicator")
    usual, prefix = communicators._CPUSHMDistributed.make_group_name, f"ablate-{os.environ['MASTER_PORT']}-"
    communicators._CPUSHMDistributed.make_group_name = staticmethod(lambda group: prefix + usual(group).lstrip("/"))
    try:
        yield
        torch.distributed.barrier()  # Once every rank has them open, they need no names.
    finally:
        for segment in Path("/dev/shm").glob(f"{prefix}*"):
            segment.unlink(missing_ok=True)
