"""What a placed config needs of each GPU, of the host and of the disk, and whether the GPUs hold it."""

import math
from dataclasses import dataclass

from contracts.sizes import Sizes
from inflight_rl.fit.placement import Placement
from inflight_rl.launch import server_memory
from inflight_rl.launch.server_memory import GIB
from orchestrator.scheduling import disk_space


@dataclass(frozen=True, kw_only=True)
class ServerFigures:
    server_gib: float  # on each of its GPUs, as is the cache
    kv_cache_gib: float
    kv_bytes_per_token: int  # over the GPUs of one copy
    kv_tokens_per_copy: int
    kv_tokens: int
    kv_tokens_per_rollout: int


@dataclass(frozen=True, kw_only=True)
class Figures:
    gpu_gib: float
    trainer_gpus: int
    server_gpus: int
    shared: bool
    parameters: int
    trainer_peak_gib: float
    trainer_state_gib: float
    trainer_room_gib: float
    host_gib: float
    weights_gib: float
    checkpoint_gib: float
    disk_gib: float | None  # None if it grows without end
    server: ServerFigures | None
    problems: list[str]


def figures_of(placement: Placement, sizes: Sizes, gpu_gib: float) -> Figures:
    config, parameters = placement.config, sum(map(math.prod, sizes.shapes.values()))
    server = _server(placement, sizes, parameters, gpu_gib) if placement.server_gpus else None
    peak = sizes.peak_bytes / GIB
    # No tensor accounts for CUDA's context, NCCL's buffers and the gaps in torch's allocator.
    room_gib = gpu_gib - (1 + 0.04 * gpu_gib) - (server.server_gib if server and placement.shared else 0)

    problems = []
    if peak > room_gib:
        problems.append(f"The trainer needs {peak:.1f} GiB of each GPU, and has room for {max(room_gib, 0):.1f}.")
    if server and server.server_gib > gpu_gib:
        problems.append(f"The server needs {server.server_gib:.1f} GiB of each GPU.")
    elif server and server.kv_tokens_per_copy < config.model.max_seq_len:
        problems.append(
            f"A server's KV cache holds {server.kv_tokens_per_copy:,} tokens, "
            f"and one call may have {config.model.max_seq_len:,}."
        )

    served = "bfloat16" if config.inference.dtype == "auto" else config.inference.dtype
    disk = disk_space.estimate(placement.with_settings({"inference.dtype": served}).config, sizes.shapes)
    total = disk.saved + disk.batches * disk.batch_each
    return Figures(
        gpu_gib=gpu_gib,
        trainer_gpus=placement.trainer_gpus,
        server_gpus=placement.server_gpus,
        shared=placement.shared,
        parameters=parameters,
        trainer_peak_gib=peak,
        trainer_state_gib=sizes.state_bytes / GIB,
        trainer_room_gib=room_gib,
        host_gib=sizes.host_bytes / GIB,
        weights_gib=disk.weights_each / GIB,
        checkpoint_gib=disk.checkpoint_each / GIB,
        disk_gib=total / GIB if math.isfinite(total) else None,
        server=server,
        problems=problems,
    )


def _server(placement: Placement, sizes: Sizes, parameters: int, gpu_gib: float) -> ServerFigures:
    config = placement.config
    beside = server_memory.beside_the_cache_gib(config, parameters, gpu_gib)
    cache = server_memory.kv_cache_gib(config, parameters, gpu_gib, placement.shared)
    if config.inference.backend == "embedded":
        cache = config.inference.kv_cache_gib or (gpu_gib - beside) / 4
    cache, copy = max(cache, 0), config.inference.vllm.tensor_parallel_size
    # With more GPUs than heads, each still holds a whole head.
    token_bytes = max(sizes.kv_heads, copy) * sizes.kv_values * server_memory.served_width(config)
    per_copy = int(cache * GIB * copy) // max(token_bytes, 1)
    tokens = per_copy * (placement.server_gpus // copy)
    return ServerFigures(
        server_gib=beside + cache,
        kv_cache_gib=cache,
        kv_bytes_per_token=token_bytes,
        kv_tokens_per_copy=per_copy,
        kv_tokens=tokens,
        kv_tokens_per_rollout=tokens // config.orchestrator.slots,
    )
