"""Answers `rl fit`'s questions, until its input ends."""

import os
import sys
import warnings
from typing import Any

import msgspec

from contracts.config import Config
from contracts.sizes import SizeRequest, Sizes
from inflight_common.errors import ConfigError
from inflight_common.runtime.process import run_main
from trainer.fit.trace import GPU, traced_peak
from trainer.model.load import skeleton
from trainer.model.memory import GIB, MemoryEstimate, shards_of
from trainer.model.resources import attention_heads
from trainer.saving import publish, shards
from trainer.world import World

_PROCESS_BYTES = 3 * GIB  # of a rank's host memory: torch, CUDA's libraries, NCCL and a batch
_STATELESS_LAYERS = ("linear_attention", "conv", "mamba")  # their state does not grow with the tokens


def sizes(config: Config, model: Any, trace: bool) -> Sizes:
    trainer, needs = config.trainer, MemoryEstimate(model, config, shards_of(config), GPU)
    peak, untraced = needs.peak(), ""
    if trace:
        try:
            peak = traced_peak(config)
        except ConfigError:
            raise
        except Exception as error:  # fake tensors raise many unrelated types where a shape depends on a value
            untraced = f"{type(error).__name__}: {error}".partition("\n")[0]
    offloaded = needs.offloadable * trainer.cpu_offload
    kv_heads, kv_values = _kv_cache(model.config.get_text_config())
    return Sizes(
        peak_bytes=peak,
        state_bytes=needs.state - offloaded,
        host_bytes=trainer.ranks * (_PROCESS_BYTES + offloaded + _saving_bytes(config, needs)),
        untraced=untraced,
        shapes=needs.shapes,
        kv_heads=kv_heads,
        kv_values=kv_values,
    )


def _saving_bytes(config: Config, needs: MemoryEstimate) -> int:
    """A rank's part of the published weights, in pinned memory that is rounded up, and the files being written."""
    ranks = config.trainer.ranks * config.trainer.nodes
    part = min(needs.trained // ranks + needs.largest_layer, needs.trained)
    copies = 2 + config.publishes_patches  # the last version, to compare
    published = copies * part * World(GPU).dtype(config.inference.dtype).itemsize
    return published + publish.FILE_BYTES + 2 * shards.FILE_BYTES


def _kv_cache(settings: Any) -> tuple[int, int]:
    """A layer with a sliding window counts as a full one."""
    kinds = getattr(settings, "layer_types", None) or [""] * settings.num_hidden_layers
    layers = sum(kind not in _STATELESS_LAYERS for kind in kinds)
    if rank := getattr(settings, "kv_lora_rank", None):  # latent attention: one compressed head
        return 1, layers * (rank + settings.qk_rope_head_dim)
    _, kv_heads, size = attention_heads(settings)
    return kv_heads, layers * 2 * size


def _serve() -> None:
    warnings.simplefilter("ignore")
    answers, model = os.fdopen(os.dup(1), "wb", buffering=0), None
    os.dup2(2, 1)  # a user's loss may print
    for line in sys.stdin.buffer:
        question = msgspec.json.decode(line, type=SizeRequest)
        config = Config.model_validate(question.config)
        model = model or skeleton(config)  # all questions are about one model
        answers.write(msgspec.json.encode(sizes(config, model, question.trace)) + b"\n")


if __name__ == "__main__":
    run_main("fit", _serve)
