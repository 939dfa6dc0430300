"""LoRA adapters in peft's format. They act through hooks, so the base model stays as it is, and can still be served."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from inflight_common.errors import ConfigError
from inflight_models.families import text_name

# Options that change the result without leaving a tensor of their own to be noticed by.
_UNSUPPORTED = ("use_dora", "alpha_pattern", "target_parameters", "layer_replication", "alora_invocation_tokens")


class LowRank(NamedTuple):
    down: Tensor
    up: Tensor  # scaled already

    def add(self, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + linear(linear(inputs[0], self.down), self.up)


@dataclass(eq=False)
class Adapter:
    """Loading in place replaces `layers`, so running sequences go on with the new ones."""

    path: str
    layers: dict[nn.Module, LowRank]

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, update in self.layers.items():
                hooks.enter_context(layer.register_forward_hook(update.add))
            yield


def read_adapter(model: Any, folder: str) -> Adapter:
    try:
        config = dict(json.loads(Path(folder, "adapter_config.json").read_bytes()))
        alpha = float(config["lora_alpha"])
        tensors = {text_name(key): each for key, each in load_file(Path(folder, "adapter_model.safetensors")).items()}
    except (OSError, ValueError, TypeError, KeyError, SafetensorError) as error:
        raise ConfigError(f"{folder} is no LoRA adapter saved by peft: {error!r}") from None
    if used := [option for option in _UNSUPPORTED if config.get(option)]:
        raise ConfigError(f"the adapter in {folder} uses {used[0]}, which the embedded server doesn't implement.")

    layers = {}
    for name, layer in model.named_modules():
        keys = [f"base_model.model.{text_name(name)}.lora_{side}.weight" for side in "AB"]
        if isinstance(layer, nn.Linear | Conv1D) and all(key in tensors for key in keys):
            down, up = (tensors.pop(key) for key in keys)
            weight: Tensor = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
            rank = down.numel() // weight.shape[1]
            if not rank or (down.shape, up.shape) != ((rank, weight.shape[1]), (weight.shape[0], rank)):
                raise ConfigError(f"the adapter in {folder} is for another model: its {name} has another shape.")
            scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
            layers[layer] = LowRank(down.to(weight, copy=True), (up.float() * scale).to(weight))
    if tensors or not layers:
        raise ConfigError(
            f"the adapter in {folder} holds {min(tensors, default='nothing')}. "
            "Only pairs of LoRA matrices for this model's linear layers can be served."
        )
    return Adapter(folder, layers)
