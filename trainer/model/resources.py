"""Memory and arithmetic: what training will need, and what it used."""

import resource
import sys
import time
from typing import Any

import psutil
import torch
from loguru import logger

from contracts.config import Config
from contracts.errors import ConfigError
from trainer.layout.tree import Tree
from trainer.model.head import CHUNK_LOGITS
from trainer.world import World

LESS_MEMORY = (
    "Lower trainer.micro_batch_tokens or model.max_seq_len, set trainer.activation_checkpointing or trainer.lora, "
    "or, on GPUs, raise trainer.ranks or set trainer.cpu_offload."
)
_GIB = 2**30


def micro_batch_tokens(config: Config, world: World) -> int:
    return config.trainer.micro_batch_tokens or (8192 if world.device.type == "cuda" else 1024)


def recomputes(config: Config, world: World) -> bool:
    chosen = config.trainer.activation_checkpointing
    return world.device.type == "cuda" if chosen is None else chosen


def check_memory(model: Any, config: Config, world: World) -> None:
    """Refuse a model whose weights and optimizer state can't fit. Activations are an estimate, so they only warn."""
    trainer, settings = config.trainer, model.config.get_text_config()
    width = world.dtype(trainer.dtype).itemsize
    # A trained weight has a float32 master, a gradient and two moments.
    per_weight = width if trainer.lora else 16 + (width if trainer.algorithm.kl_weight else 0)
    state = sum(parameter.numel() for parameter in model.parameters()) * per_weight / world.shards

    hidden, layers = settings.hidden_size, settings.num_hidden_layers
    layer = 10 * hidden + 4 * (getattr(settings, "intermediate_size", None) or 4 * hidden)  # values kept, each token
    kept = layers * hidden + layer if recomputes(config, world) else layers * layer
    tokens = max(micro_batch_tokens(config, world), config.model.max_seq_len)
    activations = tokens * kept * width + 16 * CHUNK_LOGITS[world.device.type]

    room = host = psutil.virtual_memory().total / trainer.ranks
    if world.device.type == "cuda":
        room = torch.cuda.mem_get_info(world.device)[0]
    needs = f"{state / _GIB:.1f} GiB for weights and optimizer, and up to {activations / _GIB:.1f} GiB for activations"
    logger.debug("each rank needs {}", needs)
    if state > (limit := host if trainer.cpu_offload else room):
        raise ConfigError(
            f"each trainer rank needs {needs}, but has {limit / _GIB:.1f} GiB. "
            "Set trainer.lora, or, on GPUs, raise trainer.ranks or trainer.nodes, or set trainer.cpu_offload."
        )
    if activations + (0 if trainer.cpu_offload else state) > room:
        logger.warning("each rank needs {}, and has {:.1f} GiB. {}", needs, room / _GIB, LESS_MEMORY)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Flops:
    """The arithmetic that a forward and backward pass can't do without. Recomputation is not counted."""

    def __init__(self, model: Any) -> None:
        settings, head = model.config.get_text_config(), model.get_output_embeddings().weight
        tables = {id(head), *(id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Embedding))}
        experts = getattr(settings, "num_experts_per_tok", None)

        def cost(weight: torch.Tensor) -> float:
            used = experts / len(weight) if experts and weight.ndim == 3 else 1
            return (6 if weight.requires_grad else 4) * weight.numel() * used

        self._token = sum(cost(weight) for weight in model.parameters() if id(weight) not in tables)
        self._row = cost(head)
        heads = getattr(settings, "num_attention_heads", 0)
        width = heads and heads * (getattr(settings, "head_dim", None) or settings.hidden_size // heads)
        self._edge = 12 * settings.num_hidden_layers * width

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
