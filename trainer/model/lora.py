"""LoRA, through peft. The frozen base is sharded; the adapter is small, and every rank holds all of it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig as PeftConfig
from peft import inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from contracts.config.trainer import LoraConfig
from inflight_common.errors import ConfigError
from inflight_models.families import decoder, towers
from trainer.model.policy import PolicyModel

_ADAPTER = "default"


def add_adapter(policy: PolicyModel, lora: LoraConfig, seed: int) -> None:
    model = policy.model
    linears = {
        name.rpartition(".")[2]: module
        for name, module in decoder(model).named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    }
    if unknown := set(lora.target_modules or ()) - linears.keys():
        raise ConfigError(
            f'trainer.lora.target_modules: "{min(unknown)}" is no linear layer. Choose: {", ".join(sorted(linears))}.'
        )
    base = Path(model.name_or_path)
    settings = PeftConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=lora.target_modules or sorted(linears),
        exclude_modules="|".join(rf"{re.escape(name)}\..*" for name in towers(model)) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linears.values()),
        base_model_name_or_path=str(base.resolve()) if base.is_dir() else model.name_or_path,
    )
    torch.manual_seed(seed)  # every rank must start from the same adapter
    inject_adapter_in_model(settings, model, _ADAPTER)
    for layer in _lora_layers(policy):
        layer.cast_input_dtype_enabled = False
        for matrix in (layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER]):
            matrix.weight = torch.nn.Parameter(matrix.weight.detach().to(policy.device, torch.float32))
            matrix.forward = partial(_in_compute_dtype, matrix)


def _in_compute_dtype(matrix: torch.nn.Linear, inputs: Tensor) -> Tensor:
    """peft would widen the input to the master's float32, which is slow on a GPU and is not what a server computes."""
    return linear(inputs, matrix.weight.to(inputs.dtype))


def _lora_layers(policy: PolicyModel) -> list[Any]:
    return [module for module in policy.modules() if isinstance(module, LoraLayer)]


def published_name(name: str) -> str:
    """An adapter tensor's name in peft's files."""
    return f"base_model.model.{name.replace(f'.{_ADAPTER}.', '.')}"


@contextmanager
def without_adapter(policy: PolicyModel) -> Iterator[None]:
    # peft's own switch also flips `requires_grad`.
    layers = _lora_layers(policy)
    for layer in layers:
        layer.set_scale(_ADAPTER, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(_ADAPTER, 1)
