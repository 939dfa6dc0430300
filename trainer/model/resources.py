"""What a device gets by default, and the memory and arithmetic that training used."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from loguru import logger

from contracts.config import Config
from inflight_models.families import decoder
from inflight_models.recurrent import recurrent_layers
from inflight_models.settings import widest_layer
from trainer.layout.tree import Tree
from trainer.world import World

LESS_MEMORY = (
    "Lower trainer.micro_batch_tokens or model.max_seq_len, set trainer.activation_checkpointing or trainer.lora, "
    "or, on GPUs, raise trainer.ranks or set trainer.cpu_offload. `rl fit` tells which is enough."
)


def micro_batch_tokens(config: Config, device: torch.device) -> int:
    return config.trainer.micro_batch_tokens or (8192 if device.type == "cuda" else 1024)


def recomputes(config: Config, device: torch.device) -> bool:
    chosen = config.trainer.activation_checkpointing
    return device.type == "cuda" if chosen is None else chosen


@contextmanager
def half_the_threads(config: Config, device: torch.device) -> Iterator[None]:
    """For loading, while a server on the same cores does so too. A thread that shares its core holds up the others."""
    threads = torch.get_num_threads()
    if device.type == "cpu" and config.starts_server and not config.trainer.cpu_threads:
        torch.set_num_threads(max(threads // 2, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def attention_heads(settings: Any) -> tuple[int, int, int]:
    """The heads of queries, those of keys and values, and their size. A model with no attention counts as one head."""
    settings = widest_layer(settings)
    heads = getattr(settings, "num_attention_heads", None) or 1
    size = getattr(settings, "head_dim", None) or settings.hidden_size // heads
    return heads, getattr(settings, "num_key_value_heads", None) or heads, size


class Flops:
    """The arithmetic that a forward and backward pass can't do without. Recomputation and towers are not counted."""

    def __init__(self, model: Any) -> None:
        settings, head = widest_layer(model.config.get_text_config()), model.get_output_embeddings().weight
        tables = {id(head), *(id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Embedding))}
        experts = getattr(settings, "num_experts_per_tok", None)

        def cost(weight: torch.Tensor) -> float:
            used = experts / len(weight) if experts and weight.ndim == 3 else 1
            return (6 if weight.requires_grad else 4) * weight.numel() * used

        self._token = sum(cost(weight) for weight in decoder(model).parameters() if id(weight) not in tables)
        self._row = cost(head)
        heads, _, size = attention_heads(settings)
        attending = settings.num_hidden_layers - recurrent_layers(model)
        self._edge = 12 * attending * heads * size * hasattr(settings, "num_attention_heads")

    def of(self, tree: Tree) -> float:
        edges = float((tree.positions + 1).sum())
        return float(self._token * len(tree.ids) + self._row * len(tree.row_tokens) + self._edge * edges)


# Dense bfloat16, as the makers give it. The first name that matches counts.
_PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "B200": 2250e12, "A100": 312e12}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The maker's figure if we know it, else the best of a few matrix products."""
    on_gpu = device.type == "cuda"
    if on_gpu and dtype == torch.bfloat16:
        for name, flops in _PEAK_FLOPS.items():
            if name in torch.cuda.get_device_name(device):
                return flops
    size = 8192 if on_gpu else 512
    square, seconds = torch.ones(size, size, device=device, dtype=dtype), []
    for _ in range(5):
        started = time.perf_counter()
        (square @ square)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def warn_of_emulation(config: Config, world: World) -> None:
    """Few CPUs have hardware for 16-bit products. Timing one tells on any of them."""
    if world.device.type != "cpu":
        return
    served = {} if config.inference.urls else {"inference.dtype": config.inference.dtype}
    for key, name in {"trainer.dtype": config.trainer.dtype, **served}.items():
        if (dtype := world.dtype(name)) != torch.float32:
            slowdown = peak_flops(world.device, torch.float32) / peak_flops(world.device, dtype)
            if slowdown > 2:
                advice = 'This CPU computes {:.0f} times faster in float32, so set it to "auto".'
                logger.warning("{} is {}. " + advice, key, name, slowdown)
