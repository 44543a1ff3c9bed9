"""Sampling with vLLM, inside the learner's process. Only this module imports vLLM."""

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
from ablate.train.sampling.stop_strings import StopStrings
from ablate.train.types import Completion, DivergedError, Request, Sampling, StaleWeightsError

MAX_FP32_GAP = 1e-3  # 1000 times the rounding error. In bf16, no threshold separates stale weights from rounding.
# Defaults, which the user's environment overrides. Only CPU builds read the last two.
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
        stop_strings: StopStrings | None = None,
    ) -> None:
        """`model` is the learner's model, and must still have the weights that are saved in `folder`."""
        os.environ.update({**ENVIRONMENT, **os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
        import vllm

        self._vllm = vllm
        self._model = model
        self._stop_ids = sorted(stop_ids)
        self._stop_strings = stop_strings
        self._world = world
        self._dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
        self.max_logp_gap = MAX_FP32_GAP if self._dtype == torch.float32 else math.inf
        self._can_sleep = config.train.device == "cuda"
        self._asleep = False
        self._checked: set[str] | None = None
        gpu_options = {
            "enable_sleep_mode": True,
            "gpu_memory_utilization": config.rollout.gpu_memory,
            "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
        }
        with _unique_shared_memory_names() if world.tensor_parallel > 1 and not self._can_sleep else nullcontext():
            self._engine = vllm.LLM(
                str(folder),
                dtype=str(self._dtype).removeprefix("torch."),
                distributed_executor_backend="external_launcher",
                tensor_parallel_size=world.tensor_parallel,
                # Like the other fast all-reduce paths, it needs to see the other ranks' GPUs.
                disable_custom_all_reduce=True,
                max_model_len=context,
                max_num_seqs=config.rollout.batch_size,
                generation_config="vllm",
                logprobs_mode="processed_logprobs",  # Raw log-probabilities ignore the temperature.
                enable_prefix_caching=True,
                skip_tokenizer_init=stop_strings is None,
                trust_remote_code=config.model.trust_remote_code,
                seed=0,
                **(gpu_options if self._can_sleep else {"enforce_eager": True}),
            )
        # When vLLM runs a model through transformers, it patches classes that the learner's model also uses.
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                setattr(type(module), "do_not_compile", True)  # noqa: B010 (mypy knows no such attribute.)

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        if self._asleep:
            self._engine.wake_up()
            self._asleep = False
        # One request per sample: with n > 1, vLLM would use seed + index. The prefix cache still shares the prompt.
        rows = [(request.prompt, seed) for request in requests for seed in request.seeds]
        prompts = [{"prompt_token_ids": list(prompt)} for prompt, _ in rows]
        settings = [self._settings(sampling, seed) for _, seed in rows]
        outputs = self._engine.generate(prompts, settings, use_tqdm=False) if rows else []
        completions = (self._completion(output.outputs[0]) for output in outputs)
        return [[next(completions) for _ in request.seeds] for request in requests]

    def release_memory(self) -> None:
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
            raise StaleWeightsError("vLLM did not reset its prefix cache, which was computed with the old weights.")
        self._check_arrival(sent)
        if self._asleep:
            torch.cuda.empty_cache()
            self._engine.wake_up(tags=["kv_cache"])
            self._asleep = False

    def _outgoing(self, weights: Iterable[tuple[str, Tensor]], sent: set[int]) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights under their names in the saved model files.

        Adds to `sent` the checksum of each full tensor and of this rank's slices of it.
        """
        parts = self._world.tensor_parallel
        for parameter_name, weight in weights:
            cast = weight.detach().to(self._dtype, copy=True)  # vLLM may keep or modify the tensor that it receives.
            for name, tensor in revert_weight_conversion(self._model, {parameter_name: cast}).items():
                dimensions = range(tensor.ndim if parts > 1 else 0)
                slices = [tensor.tensor_split(parts, dimension)[self._world.rank % parts] for dimension in dimensions]
                sent.update(map(_checksum, (tensor, *slices)))
                yield name, tensor

    def _check_arrival(self, sent: set[int]) -> None:
        """Compare checksums, because in bf16 one update changes log-probabilities by less than rounding does."""
        (checksums,) = self._engine.apply_model(lambda model: {n: _checksum(w) for n, w in model.named_parameters()})
        # Match by checksum, because vLLM uses its own parameter names.
        matching = {name for name, checksum in checksums.items() if checksum and checksum in sent}
        if self._checked is None:
            # The first load sends the saved weights again, so tensors that do not match are ones that vLLM fuses or
            # repacks.
            self._checked = matching
        if not self._checked:
            raise StaleWeightsError("none of vLLM's weights can be checked for this model. Use rollout.engine=torch.")
        if stale := sorted(self._checked - matching):
            raise StaleWeightsError(
                f"the new weights did not reach vLLM: {len(stale)} of the {len(self._checked)} tensors that can be "
                f"checked differ from the learner's, including {stale[0]}."
            )

    def _settings(self, sampling: Sampling, seed: int) -> Any:
        text_settings = {
            "stop": self._stop_strings and list(self._stop_strings.strings),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }
        return self._vllm.SamplingParams(
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_k=sampling.top_k or 0,
            top_p=sampling.top_p,
            seed=seed,
            stop_token_ids=self._stop_ids,
            logprobs=0,
            **(text_settings if self._stop_strings else {"detokenize": False}),
        )

    def _completion(self, output: Any) -> Completion:
        ids = tuple(output.token_ids)
        logp = tuple(choices[id_].logprob for id_, choices in zip(ids, output.logprobs, strict=True))
        if not math.isfinite(sum(logp)):
            raise DivergedError("the model's logits are not finite")
        if self._stop_strings and (end := self._stop_strings.end(ids)):
            return Completion(ids[:end], logp[:end], truncated=False)
        return Completion(ids, logp, truncated=ids[-1] not in self._stop_ids and output.finish_reason == "length")


def _refresh_tied_head(model: Any) -> None:
    """A reload skips an output head that is tied to the embeddings, and CPU builds keep a repacked copy of it."""
    head = getattr(model, "lm_head", None)
    if (
        head is not None
        and sum(weight is head.weight for _, weight in model.named_parameters(remove_duplicate=False)) > 1
    ):
        head.quant_method.process_weights_after_loading(head)


def _checksum(tensor: Tensor) -> int:
    """The sum of the bit patterns. It is exact, and unaffected by element order and zero padding."""
    bits = tensor.detach().reshape(-1).view({2: torch.int16, 4: torch.int32}.get(tensor.element_size(), torch.int8))
    return sum(int(part.sum()) for part in bits.split(2**25))  # Summing makes an int64 copy, so sum in chunks.


@contextmanager
def _unique_shared_memory_names() -> Iterator[None]:
    """Give this run's shared memory segments unique names.

    On a CPU, vLLM uses the same names for every run and leaves the segments behind, which makes the next run fail.
    """
    communicators = importlib.import_module("vllm.distributed.device_communicators.cpu_communicator")
    default_name, prefix = communicators._CPUSHMDistributed.make_group_name, f"ablate-{os.environ['MASTER_PORT']}-"
    communicators._CPUSHMDistributed.make_group_name = staticmethod(
        lambda group: prefix + default_name(group).lstrip("/")
    )
    try:
        yield
        torch.distributed.barrier()  # Once every rank has opened the segments, they can be unlinked.
    finally:
        for segment in Path("/dev/shm").glob(f"{prefix}*"):
            segment.unlink(missing_ok=True)
