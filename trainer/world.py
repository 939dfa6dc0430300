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
from inflight_common.errors import RunError

T = TypeVar("T")

_TIMEOUT_MARGIN_S = 60  # a wait with a named cause should give up before a collective does


class ProcessGroupError(RunError):
    """The ranks could not set up their communication. Unless one of them died meanwhile, they never will."""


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
        try:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_timeout(config))
            mesh = _mesh(config, device)
            world = cls(device, dist.get_rank(), dist.get_world_size(), mesh).for_another_thread(config)
            for group in mesh.get_all_groups():
                if group.size() > 1:  # NCCL connects only at a group's first collective
                    dist.all_reduce(torch.zeros(1, device=device), group=group)
        except RuntimeError as error:
            raise ProcessGroupError(
                f"rank {os.environ['RANK']} can't connect to the other ranks: {' '.join(str(error).split())} "
                "Check that each rank has a GPU of its own and room in /dev/shm, and that NCCL_SOCKET_IFNAME and "
                "GLOO_SOCKET_IFNAME name an interface that all nodes reach. NCCL_DEBUG=INFO shows more."
            ) from error
        yield world
        dist.destroy_process_group()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def shards(self) -> int:
        """How many ranks hold one copy of the model between them."""
        return self.mesh.shape[-1] if self.mesh else 1

    @property
    def replica(self) -> int:
        """The copy of the model that this rank holds a part of. Under hybrid sharding each node has one."""
        return self.rank // self.shards

    def for_another_thread(self, config: Config) -> Self:
        """Two threads that share a process group would mix up each other's collectives."""
        if self.size == 1:
            return self
        group: Any = dist.new_group(backend="gloo", timeout=_timeout(config))
        return replace(self, host_group=group)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return self.all_gather(value)[0]

    def dtype(self, name: str) -> torch.dtype:
        auto = "bfloat16" if self.device.type == "cuda" else "float32"
        dtype: torch.dtype = getattr(torch, auto if name == "auto" else name)
        return dtype


def _mesh(config: Config, device: torch.device) -> DeviceMesh:
    trainer = config.trainer
    if trainer.sharding != "hybrid" or trainer.nodes == 1:
        return init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("shard",))
    # `init_device_mesh` would give these groups torch's default timeout.
    ranks, timeout = torch.arange(dist.get_world_size()).view(trainer.nodes, trainer.ranks), _timeout(config)
    groups: list[Any] = [dist.new_subgroups_by_enumeration(each.tolist(), timeout)[0] for each in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=("replicate", "shard"))


def _timeout(config: Config) -> timedelta:
    return timedelta(seconds=config.stall_timeout_s + _TIMEOUT_MARGIN_S)
