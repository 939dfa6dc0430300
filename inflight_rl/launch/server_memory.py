"""How vLLM's share of a GPU divides into weights, working memory and KV cache. `rl train` and `rl fit` both use it."""

import math

from contracts.config import Config
from inflight_common.errors import ConfigError
from orchestrator.scheduling.disk_space import tensor_shapes

GIB = 2**30
# The trainer keeps 16 bytes for each parameter, and the server 2, so the trainer gets the larger part of a shared GPU.
_SHARED_UTILIZATION = 0.35


def utilization(config: Config, shared: bool) -> float:
    vllm = config.inference.vllm
    given = "gpu_memory_utilization" in vllm.model_fields_set
    return _SHARED_UTILIZATION if shared and not given else vllm.gpu_memory_utilization


def served_width(config: Config) -> int:
    """Bytes a value, on a GPU."""
    return 4 if config.inference.dtype == "float32" else 2


def beside_the_cache_gib(config: Config, parameters: int, gpu_gib: float) -> float:
    """Weights, CUDA's context and graphs, and the activations of vLLM's batch, which is larger on larger GPUs."""
    weights = parameters * served_width(config) / config.inference.vllm.tensor_parallel_size
    return weights / GIB + 1.5 + 0.05 * gpu_gib


def kv_cache_gib(config: Config, parameters: int, gpu_gib: float, shared: bool) -> float:
    """On each GPU. Negative if the share is too small for the rest."""
    left = utilization(config, shared) * gpu_gib - beside_the_cache_gib(config, parameters, gpu_gib)
    return config.inference.kv_cache_gib or math.floor(10 * left) / 10


def sharing_arguments(config: Config, gpu_gib: float | None) -> list[str]:
    """Left to size its cache, vLLM would count what the trainer allocates meanwhile against its own share."""
    share = utilization(config, shared=True)
    arguments = [f"--inference.vllm.gpu_memory_utilization={share}"]
    if config.inference.kv_cache_gib:
        return arguments
    parameters = sum(map(math.prod, tensor_shapes(config.model.name).values()))
    if not (gpu_gib and parameters):
        raise ConfigError(
            "vLLM and the trainer share a GPU, and its KV cache can't be sized, since the size of "
            f"{'the model' if gpu_gib else 'that GPU'} is unknown. Set inference.kv_cache_gib: see `rl fit`."
        )
    if (cache_gib := kv_cache_gib(config, parameters, gpu_gib, shared=True)) <= 0:
        raise ConfigError(
            f"vLLM's {share:.0%} of the GPU that it shares with the trainer leave no room for a KV cache. "
            "Raise inference.vllm.gpu_memory_utilization, or use more GPUs; `rl fit` tells what fits."
        )
    return [*arguments, f"--inference.kv_cache_gib={cache_gib}"]
