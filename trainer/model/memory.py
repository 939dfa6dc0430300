"""A rank's memory by formula, which takes no time. The tests hold it against the trace that `rl fit` makes."""

from collections.abc import Iterable
from typing import Any

import psutil
import torch
from loguru import logger

from contracts.config import Config
from inflight_common.errors import ConfigError
from inflight_models.settings import widest_layer
from trainer.model import resources
from trainer.model.head import CHUNK_LOGITS
from trainer.model.policy import PolicyModel
from trainer.world import World

GIB = 2**30
_TRAINED_BYTES = 16  # a float32 master, its gradient and two moments


def shards_of(config: Config) -> int:
    trainer = config.trainer
    return trainer.ranks * (1 if trainer.sharding == "hybrid" else trainer.nodes)


class MemoryEstimate:
    """In bytes. `model` needs no weights."""

    def __init__(self, model: Any, config: Config, shards: int, device: torch.device) -> None:
        trainer, lora = config.trainer, config.trainer.lora
        self._config, self._shards, self._device = config, shards, device
        self._settings = widest_layer(model.config.get_text_config())
        self._width = width = World(device).dtype(trainer.dtype).itemsize
        self._trains_all = lora is None
        self._gathers = trainer.ranks * trainer.nodes > 1 or trainer.cpu_offload or (width < 4 and not lora)

        layers = PolicyModel(model, device).layers() or [model.base_model]
        sizes = [_count(layer.parameters()) for layer in layers]
        self.parameters = _count(model.parameters())
        self.shapes = {name: list(weight.shape) for name, weight in model.named_parameters()}
        self.trained = lora.parameters(self.shapes) if lora else self.parameters
        self._layer, self._root = max(sizes), self.parameters - sum(sizes)
        self._head = model.get_output_embeddings().weight.numel()
        self.largest_layer = max(self._layer, self._head)
        self._norms_heads = any(name.endswith("q_norm") for name, _ in layers[-1].named_modules())

        shard = self.parameters // shards
        reference = shard * width if trainer.algorithm.kl_weight else 0
        self.offloadable = shard * width if lora else _TRAINED_BYTES * shard + reference
        self.state = self.offloadable + (_TRAINED_BYTES * self.trained if lora else 0)  # each rank has all the adapter
        self.loading = shard * (width if lora else 4)

    def peak(self, tokens: int | None = None) -> int:
        """On the device, with micro-batches of that many tokens, all trained. By default, full ones."""
        config = self._config
        if tokens is None:
            tokens = max(resources.micro_batch_tokens(config, self._device), config.model.max_seq_len)
        peak = self.state + max(self._in_a_pass(tokens), self._reducing_the_root())
        return max(peak - self.offloadable, self.loading) if config.trainer.cpu_offload else peak

    def _in_a_pass(self, tokens: int) -> int:
        """The backward pass is fullest at its start: in the output head, or in the last layer."""
        width, trains, gathers, head = self._width, self._trains_all, self._gathers, self._head
        hidden, recomputes = self._settings.hidden_size, resources.recomputes(self._config, self._device)
        saved, temporary = (tokens * each for each in self._layer_bytes())
        kept = self._settings.num_hidden_layers * (tokens * hidden * width if recomputes else saved)

        logits = min(tokens * head // hidden, CHUNK_LOGITS[self._device.type])
        chunk = max(18 * logits, (4 + 3 * width) * logits + trains * head * width)  # its softmax, or its product
        prefetched = (self._shards > 1) * self._layer * width
        in_the_head = chunk + tokens * hidden * (4 + 4 * width) + trains * head * 4 + prefetched

        gradients = trains * (self._layer * (width + gathers * 4) + head * width)  # with FSDP's float32 buffer
        in_a_layer = recomputes * saved + temporary + gathers * self._layer * width + prefetched + gradients
        return int(gathers * self._root * width + kept + max(in_the_head, in_a_layer))

    def _reducing_the_root(self) -> int:
        """The embeddings and the head stay gathered for the whole pass, and are reduced together at its end."""
        if not self._trains_all:
            return 0
        return int(self._root * (4 + max(self._width, 4 // self._shards) if self._gathers else 4))

    def _layer_bytes(self) -> tuple[int, int]:
        """For each token: what a layer saves for its backward pass, and what that pass adds for a moment."""

        def setting(name: str) -> int:
            return getattr(self._settings, name, None) or 0

        width, hidden = self._width, setting("hidden_size")
        heads, kv_heads, size = resources.attention_heads(self._settings)
        queries, keys = heads * size, kv_heads * size
        inner, routed = setting("intermediate_size") or 4 * hidden, 0
        if experts := setting("num_experts_per_tok"):
            inner, routed = experts * (setting("moe_intermediate_size") or inner), experts * hidden
        normed = 2 * hidden + self._norms_heads * (queries + keys)  # in float32, and again for the norm's own gradient
        saved = width * (2 * hidden + 3 * queries + 2 * keys + 4 * inner + 2 * routed)
        return saved + normed * (4 + self._trains_all * width), 2 * width * max(inner, routed)


def check_room(model: Any, config: Config, world: World) -> None:
    """Refuse what can't fit. Full micro-batches may never come, so they only warn."""
    needs = MemoryEstimate(model, config, world.shards, world.device)
    room = host = psutil.virtual_memory().total / config.trainer.ranks
    if world.device.type == "cuda":
        room = torch.cuda.mem_get_info(world.device)[0]
    told = f"{needs.state / GIB:.1f} GiB for weights and optimizer, and {needs.peak() / GIB:.1f} GiB at its peak"
    logger.debug("each rank needs {}", told)
    for need, limit in [(needs.peak(0), room), (needs.offloadable * config.trainer.cpu_offload, host)]:
        if need > limit:
            raise ConfigError(
                f"each trainer rank needs {told}, but has {limit / GIB:.1f} GiB. Set trainer.lora, or, on GPUs, "
                "raise trainer.ranks or trainer.nodes, or set trainer.cpu_offload. `rl fit` tells which is enough."
            )
    if needs.peak() > room:
        logger.warning("each rank needs {}, and has {:.1f} GiB. {}", told, room / GIB, resources.LESS_MEMORY)


def _count(weights: Iterable[torch.Tensor]) -> int:
    return sum(weight.numel() for weight in weights)
