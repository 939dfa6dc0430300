"""This rank's place among the others."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from contracts.config import Config

T = TypeVar("T")

_TIMEOUT_MARGIN_S = 60  # a wait with a named cause should give up before a collective does


@dataclass(frozen=True)
class World:
    """By default, one rank on the CPU, with no process group."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009
    rank: int = 0
    size: int = 1
    mesh: DeviceMesh | None = None
    host_group: dist.ProcessGroup | None = None  # gloo, for Python objects

    @classmethod
    @contextmanager
    def joined(cls, config: Config) -> Iterator[Self]:
        """The world that torchrun's variables describe."""
        trainer, device = config.trainer, torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        torch.set_num_threads(trainer.cpu_threads or max(torch.get_num_threads() // trainer.ranks, 1))
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_timeout(config))
        if trainer.sharding == "hybrid" and trainer.nodes > 1:
            mesh = init_device_mesh(device.type, (trainer.nodes, trainer.ranks), mesh_dim_names=("copy", "shard"))
        else:
            mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("shard",))
        yield cls(device, dist.get_rank(), dist.get_world_size(), mesh).for_another_thread(config)
        dist.destroy_process_group()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def shards(self) -> int:
        """How many ranks hold one copy of the model between them."""
        return self.mesh.shape[-1] if self.mesh else 1

    def for_another_thread(self, config: Config) -> Self:
        """Two threads that share a process group would mix up each other's collectives."""
        if self.size == 1:
            return self
        group: Any = dist.new_group(backend="gloo", timeout=_timeout(config))
        return replace(self, host_group=group)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def agree(self, value: T) -> T:
        """Rank 0's value."""
        return self.gather(value)[0]

    def dtype(self, name: str) -> torch.dtype:
        auto = "bfloat16" if self.device.type == "cuda" else "float32"
        dtype: torch.dtype = getattr(torch, auto if name == "auto" else name)
        return dtype


def _timeout(config: Config) -> timedelta:
    return timedelta(seconds=config.stall_timeout_s + _TIMEOUT_MARGIN_S)
