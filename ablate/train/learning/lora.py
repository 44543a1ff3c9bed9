"""LoRA through PEFT. This is the one module that imports it. Samplers and final weights get the adapter merged in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from ablate.config import LoraConfig
from ablate.errors import InputError
from ablate.train.learning.packing import Tokens
from ablate.train.learning.policy import Policy
from ablate.train.learning.sharding import whole

ADAPTER = "default"


class Adapter:
    """Making one freezes `model`, and adds the adapter's layers to it."""

    def __init__(self, model: PreTrainedModel, config: LoraConfig) -> None:
        import peft
        from peft.tuners import lora

        chosen = _targets(model, [config.targets] if isinstance(config.targets, str) else config.targets)
        is_transposed = any(type(model.get_submodule(name)) is not torch.nn.Linear for name in chosen)
        settings: Any = peft.LoraConfig  # It declares alpha an integer, and takes any number.
        self._config = settings(
            task_type="CAUSAL_LM",
            r=config.rank,
            lora_alpha=config.alpha,
            target_modules=chosen,
            fan_in_fan_out=is_transposed,
        )
        peft.inject_adapter_in_model(self._config, model)
        self._layers: dict[str, Any] = {
            name: each for name, each in model.named_modules() if isinstance(each, lora.LoraLayer)
        }
        if odd := [name for name, layer in self._layers.items() if not isinstance(layer, lora.Linear)]:
            raise InputError(
                f"LoRA cannot be merged into {odd[0]}. Name other layers in lora.targets.", keys=["lora.targets"]
            )
        model.eval()

    @contextmanager
    def off(self) -> Iterator[None]:
        """By a scale of 0, because PEFT's own switch changes `requires_grad`, which FSDP has noted."""
        for layer in self._layers.values():
            layer.set_scale(ADAPTER, 0)
        try:
            yield
        finally:
            for layer in self._layers.values():
                layer.set_scale(ADAPTER, 1)

    def merged(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, under the names that they had before the adapter was added."""
        for name, tensor in tensors.items():
            owner, is_adapted, own = name.partition(".base_layer.")
            if is_adapted and own == "weight":
                layer = self._layers[owner]
                down, up = (whole(tensors[f"{owner}.lora_{part}.{ADAPTER}.weight"]).detach() for part in "AB")
                change = layer.scaling[ADAPTER] * up @ down
                yield f"{owner}.weight", whole(tensor).detach() + (change.T if layer.fan_in_fan_out else change)
            elif ".lora_" not in name:
                yield name.replace(".base_layer.", "."), whole(tensor)

    def save(self, tensors: Mapping[str, Tensor], folder: Path | None) -> None:
        """For `PeftModel.from_pretrained`. Every rank calls this, and one has a `folder`."""
        own = {
            f"base_model.model.{name.replace(f'.{ADAPTER}.', '.')}": whole(tensor).detach().cpu()
            for name, tensor in tensors.items()
            if ".lora_" in name
        }
        if folder:
            self._config.save_pretrained(str(folder))
            save_file(own, folder / "adapter_model.safetensors")


def _targets(model: PreTrainedModel, wanted: list[str]) -> list[str]:
    """The full names of the linear layers whose names end so. The output head is never among them."""
    head = model.get_output_embeddings()
    linear = [
        name
        for name, module in model.named_modules()
        if (type(module) is torch.nn.Linear or type(module).__name__ == "Conv1D") and module is not head
    ]
    chosen = set()
    for ending in wanted:
        if not (found := [name for name in linear if ending == "all-linear" or f".{name}".endswith(f".{ending}")]):
            names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear))
            raise InputError(
                f"lora.targets: {ending!r} is none of this model's linear layers: {names}.", keys=["lora.targets"]
            )
        chosen.update(found)
    return sorted(chosen)


class Unadapted:
    """The reference under LoRA: the policy itself, without its adapter."""

    def __init__(self, policy: Policy, adapter: Adapter) -> None:
        self._policy = policy
        self._adapter = adapter
        self.distribution = policy.distribution  # The output head has no adapter.

    def __call__(self, tokens: Tokens) -> dict[str, Tensor]:
        with torch.no_grad(), self._adapter.off():
            found: dict[str, Tensor] = self._policy(tokens)
        return found

    def features(self, tokens: Tokens) -> Tensor:
        with torch.no_grad(), self._adapter.off():
            return self._policy.features(tokens)
