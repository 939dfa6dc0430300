"""The smallest change that makes a run fit.

Smallest are settings that alter neither the hardware nor what is learned. Then come more GPUs, offloading, LoRA and a
shorter context. The formula picks from those, and a trace confirms its pick.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from msgspec import structs

from contracts.sizes import Sizes
from inflight_common.errors import ConfigError
from inflight_rl.fit.figures import Figures, figures_of
from inflight_rl.fit.placement import Placement
from inflight_rl.fit.sizer import Sizer
from inflight_rl.launch.server_memory import utilization

_NODE_GPUS = 8
_MOST_TRACES = 4
_RANKS, _COPY = "trainer.ranks", "inference.vllm.tensor_parallel_size"


@dataclass(frozen=True)
class Suggestion:
    settings: dict[str, Any]
    gpus: int  # in all
    figures: Figures


@dataclass(frozen=True)
class _Option:
    size: float
    settings: dict[str, Any]


def smallest_change(
    placement: Placement, traced: Sizes, gpu_gib: float, ask: Sizer, more_gpus: bool
) -> Suggestion | None:
    error, traces = traced.peak_bytes / ask(placement.config, False).peak_bytes, 0
    for settings in _by_size(list(_options(placement))):
        try:
            changed = _changed(placement, settings)
        except ConfigError:
            continue
        if changed.gpus > placement.gpus and not more_gpus:
            continue
        guess = ask(changed.config, False)
        if figures_of(changed, structs.replace(guess, peak_bytes=int(guess.peak_bytes * error)), gpu_gib).problems:
            continue
        sizes = ask(changed.config, True)
        if not (figures := figures_of(changed, sizes, gpu_gib)).problems:
            return Suggestion(settings, changed.gpus, figures)
        error, traces = sizes.peak_bytes / guess.peak_bytes, traces + 1
        if traces == _MOST_TRACES:
            break
    return None


def _changed(placement: Placement, settings: dict[str, Any]) -> Placement:
    serving = placement.server_gpus and max(placement.server_gpus, settings.get(_COPY, 1))
    shared = placement.shared and not settings.keys() & {_RANKS, _COPY}
    return replace(placement.with_settings(settings), server_gpus=serving, shared=shared)


def _by_size(options: list[_Option]) -> Iterator[dict[str, Any]]:
    """Every one, two or three options that set different keys."""
    picks = [pick for count in (1, 2, 3) for pick in combinations(options, count)]
    for pick in sorted(picks, key=lambda pick: sum(option.size for option in pick)):
        merged = {key: value for option in pick for key, value in option.settings.items()}
        if len(merged) == sum(len(option.settings) for option in pick):
            yield merged


def _options(placement: Placement) -> Iterator[_Option]:
    config, trainer, longest = placement.config, placement.config.trainer, placement.config.model.max_seq_len
    if trainer.activation_checkpointing is False:
        yield _Option(2, {"trainer.activation_checkpointing": True})
    tokens, size = trainer.micro_batch_tokens or 8192, 1.0
    while tokens > longest:
        tokens, size = max(tokens // 2, longest), size + 0.1
        yield _Option(size, {"trainer.micro_batch_tokens": tokens})
    if trainer.sharding == "hybrid" and trainer.nodes > 1:
        yield _Option(4, {"trainer.sharding": "full"})
    yield from _server_options(placement)
    yield from _more_ranks(placement)
    if not trainer.cpu_offload:
        yield _Option(60, {"trainer.cpu_offload": True})
    if not trainer.lora:
        yield _Option(70, {"trainer.lora.rank": 16})
    for halvings in (1, 2):
        yield _Option(80 + halvings, {"model.max_seq_len": max(longest >> halvings, 1)})
    if config.inference.kv_cache_gib:
        yield _Option(1, {"inference.kv_cache_gib": None})


def _server_options(placement: Placement) -> Iterator[_Option]:
    config = placement.config
    if not placement.server_gpus or config.inference.backend == "embedded":
        return
    now = utilization(config, placement.shared)
    for share in (0.1, 0.15, 0.2, 0.25, 0.3, 0.5, 0.7) if placement.shared else (0.95,):
        if share != now:
            yield _Option(3 + abs(share - now), {"inference.vllm.gpu_memory_utilization": share})
    for copy in (2, 4, 8):
        if copy > config.inference.vllm.tensor_parallel_size:
            yield _Option(copy / 8 + (3 if copy <= placement.server_gpus else 20), {_COPY: copy})


def _more_ranks(placement: Placement) -> Iterator[_Option]:
    """A trainer that shared its GPUs first gets as many of its own."""
    trainer = placement.config.trainer
    for doublings in range(0 if placement.shared else 1, 8):
        gpus, size = placement.trainer_gpus << doublings, 20 + 4.5 * doublings
        ranks = min(gpus, max(_NODE_GPUS, trainer.ranks))
        settings: dict[str, Any] = {_RANKS: ranks}
        if gpus > ranks:
            settings["trainer.nodes"] = -(-gpus // ranks)
            if trainer.sharding == "hybrid":
                settings["trainer.sharding"] = "full"
        yield _Option(size, settings)
