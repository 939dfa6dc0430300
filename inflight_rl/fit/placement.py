"""Which GPUs a config would use. The config alone decides, so the answer is the same on any machine."""

from dataclasses import dataclass, replace
from typing import Any, Self

from contracts.config import Config, load_config
from inflight_common.errors import ConfigError
from inflight_rl.launch.local import split_gpus


@dataclass(frozen=True)
class Placement:
    config: Config  # with the ranks that it would get
    server_gpus: int  # 0 if the run starts none
    shared: bool = False

    @property
    def trainer_gpus(self) -> int:
        return self.config.trainer.ranks * self.config.trainer.nodes

    @property
    def gpus(self) -> int:
        return max(self.trainer_gpus, self.server_gpus) if self.shared else self.trainer_gpus + self.server_gpus

    def with_settings(self, settings: dict[str, Any]) -> Self:
        """The keys are dotted."""
        return replace(self, config=load_config([self.config.as_written(), settings]))


def place(config: Config, host_gpus: int | None) -> Placement:
    trainer, slurm = config.trainer, config.cluster.slurm
    ranks = trainer.ranks if "ranks" in trainer.model_fields_set else None
    host_gpus = host_gpus or (slurm.gpus_per_node if slurm else None)
    if trainer.nodes > 1 or (slurm and slurm.inference_nodes):
        serving = (slurm.inference_nodes if slurm else 0) * (host_gpus or 0)
        placement, ranks = Placement(config, serving), ranks or (host_gpus if slurm else None)
    elif not config.starts_server:
        placement, ranks = (
            Placement(config, 0),
            ranks or (None if config.inference.urls or config.inference.joined_only else host_gpus),
        )
    else:
        embedded = config.inference.backend == "embedded"
        names = [str(index) for index in range(host_gpus or _implied_gpus(config, ranks, embedded))]
        split = split_gpus(config, names, embedded)
        placement, ranks = Placement(config, len(split.inference), split.shared), ranks or len(split.trainer)
    if host_gpus and ranks and ranks > host_gpus:
        raise ConfigError(f"trainer.ranks is {ranks}, and a host has {host_gpus} GPUs. Lower it, or raise --gpus.")
    return placement.with_settings({"trainer.ranks": ranks or 1})


def _implied_gpus(config: Config, ranks: int | None, embedded: bool) -> int:
    """A side whose count is not given has as many as the other. With no count at all, one GPU is shared."""
    vllm = config.inference.vllm
    copy = vllm.tensor_parallel_size
    serving = config.cluster.inference_gpus or copy * (vllm.data_parallel_size or 0)
    if not serving and not ranks:
        return 1 if copy == 1 else 2 * copy
    serving = serving or (1 if embedded else max((ranks or 0) // copy, 1) * copy)
    return serving + (ranks or serving)
