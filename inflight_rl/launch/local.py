"""The parts of a run on one host, with its GPUs divided between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from contracts.config import Config
from inflight_common.errors import ConfigError
from inflight_common.host.gpus import gpu_memory_gib
from inflight_rl.launch.server_memory import sharing_arguments
from inflight_rl.supervisor.part import Part

_PRELOADS = {"inference": ["inference.embedded.server"], "trainer": ["trainer.process.launch", "trainer.loop"]}


@dataclass(frozen=True)
class GpuSplit:
    inference: Sequence[str]
    trainer: Sequence[str]

    @property
    def shared(self) -> bool:
        return not set(self.inference).isdisjoint(self.trainer)


def local_parts(config: Config, arguments: Sequence[str], gpus: Sequence[str], embedded: bool = False) -> list[Part]:
    """`arguments` name the config; `gpus` are the visible ones; `embedded` says that the server won't be vLLM."""
    if config.trainer.nodes > 1:
        raise ConfigError(
            f"trainer.nodes is {config.trainer.nodes}, and `rl train` reaches other hosts only through Slurm. Add "
            "[cluster.slurm], start `inference`, `trainer` and `orchestrator` by hand, or set trainer.nodes to 1."
        )
    roles = ["inference", "trainer", "orchestrator"] if config.starts_server else ["trainer", "orchestrator"]
    if config.cluster.inference_gpus and (config.inference.urls or config.inference.joined_only or not gpus):
        cause = "inference.urls names the servers, so none is started" if config.inference.urls else "no GPU is visible"
        cause = "inference.joined_only starts no server" if config.inference.joined_only else cause
        raise ConfigError(f"cluster.inference_gpus is set, but {cause}. Remove it.")
    if gpus:
        _check_fit("trainer.ranks", config.trainer.ranks, gpus)
    if embedded and not gpus:  # CUDA does not survive a fork
        return [Part(role, arguments, preloads=_PRELOADS.get(role, ())) for role in roles]
    if gpus and not config.orchestrator.env and config.sft and "ranks" not in config.trainer.model_fields_set:
        arguments = [*arguments, f"--trainer.ranks={len(gpus)}"]
    if not (config.starts_server and gpus):
        return [Part(role, arguments) for role in roles]
    split = split_gpus(config, gpus, embedded)
    arguments = [*arguments, f"--trainer.ranks={len(split.trainer)}"]
    if split.shared and not embedded:
        arguments += sharing_arguments(config, gpu_memory_gib(split.inference[0]))
    return [
        Part("inference", arguments, {"CUDA_VISIBLE_DEVICES": ",".join(split.inference)}),
        Part("trainer", arguments, {"CUDA_VISIBLE_DEVICES": ",".join(split.trainer)}),
        Part("orchestrator", arguments),
    ]


def split_gpus(config: Config, gpus: Sequence[str], embedded: bool) -> GpuSplit:
    """The server takes GPUs from the front and the trainer from the back. They share those that both reach."""
    if embedded and (config.cluster.inference_gpus or 1) > 1:
        raise ConfigError("cluster.inference_gpus is above 1, but the embedded server uses one GPU. Install vLLM.")
    ranks = config.trainer.ranks if "ranks" in config.trainer.model_fields_set else None
    serving = 1 if embedded else _vllm_gpus(config, gpus, ranks)
    ranks = ranks or len(gpus) - serving or len(gpus)
    return GpuSplit(gpus[:serving], gpus[-ranks:])


def _vllm_gpus(config: Config, gpus: Sequence[str], ranks: int | None) -> int:
    """As many as the config asks for. Otherwise whole copies on those that the ranks leave, or on half."""
    asked, vllm = config.cluster.inference_gpus, config.inference.vllm
    _check_fit("inference.vllm.tensor_parallel_size", vllm.tensor_parallel_size, gpus)
    if vllm.data_parallel_size:
        product = "inference.vllm.tensor_parallel_size times data_parallel_size"
        needed = vllm.tensor_parallel_size * vllm.data_parallel_size
        if asked not in (None, needed):
            raise ConfigError(f"cluster.inference_gpus is {asked}, but {product} is {needed}. Remove one of them.")
        _check_fit(product, needed, gpus)
        return needed
    if asked:
        _check_fit("cluster.inference_gpus", asked, gpus)
        if asked % vllm.tensor_parallel_size:
            raise ConfigError(
                f"cluster.inference_gpus is {asked}. "
                f"Make it a multiple of inference.vllm.tensor_parallel_size, {vllm.tensor_parallel_size}."
            )
        return asked
    free = len(gpus) - ranks if ranks else math.ceil(len(gpus) / 2)
    return max(1, (free or len(gpus)) // vllm.tensor_parallel_size) * vllm.tensor_parallel_size


def _check_fit(key: str, count: int, gpus: Sequence[str]) -> None:
    if count > len(gpus):
        visible = "1 GPU is" if len(gpus) == 1 else f"{len(gpus)} GPUs are"
        raise ConfigError(f"{key} is {count}, but only {visible} visible. Lower it, or check CUDA_VISIBLE_DEVICES.")
