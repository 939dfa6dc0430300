"""Tensors as safetensors files, one a rank, that any number of ranks can load.

A file holds its rank's slice of each tensor, as it lies in memory. Its metadata says where each slice belongs.
"""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import msgspec
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from contracts.errors import ConfigError
from trainer.world import World


class _Slice(msgspec.Struct):
    shape: list[int]  # of the whole tensor
    start: list[int]


def save_shard(tensors: Mapping[str, Tensor], folder: Path, world: World) -> Path | None:
    """This rank's file. None if other ranks hold the same as it does."""
    own, slices = {}, {}
    for name, tensor in tensors.items():
        local, where = _local(tensor)
        if local.numel() and world.rank < (world.shards if isinstance(tensor, DTensor) else 1):
            own[name], slices[name] = local.contiguous(), where
    if not own:
        return None
    path = folder / f"shard_{world.rank}.safetensors"
    save_file(own, path, {"slices": msgspec.json.encode(slices).decode()})
    path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private
    return path


@torch.no_grad()
def load_shards(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Fill each tensor in place, reading only what this rank holds."""
    targets, filled = {name: _local(tensor) for name, tensor in tensors.items()}, Counter[str]()
    for path in sorted(folder.glob("shard_*.safetensors")):
        with safe_open(path, "pt") as file:
            for name, stored in msgspec.json.decode(file.metadata()["slices"], type=dict[str, _Slice]).items():
                if name not in targets or targets[name][1].shape != stored.shape:
                    raise _misfit(folder, name)
                (local, where), piece = targets[name], file.get_slice(name)
                first = list(map(max, where.start, stored.start))
                end = list(map(min, _end(where, list(local.shape)), _end(stored, piece.get_shape())))
                if all(low < high for low, high in zip(first, end, strict=True)):
                    part = piece[_index(stored, first, end)] if first else file.get_tensor(name)
                    local[_index(where, first, end)] = part
                    filled[name] += part.numel()
    for name, (local, _) in targets.items():
        if filled[name] != local.numel():
            raise _misfit(folder, name)


def _local(tensor: Tensor) -> tuple[Tensor, _Slice]:
    where = _Slice(list(tensor.shape), [0] * tensor.ndim)
    if not isinstance(tensor, DTensor):
        return tensor, where
    mesh, placement = tensor.device_mesh, tensor.placements[-1]  # any other dimension of the mesh holds copies
    assert isinstance(placement, Shard)
    rows = -(-tensor.shape[placement.dim] // mesh.shape[-1])  # as `torch.chunk` cuts
    where.start[placement.dim] = rows * mesh.get_local_rank(mesh.ndim - 1)
    return tensor.to_local(), where


def _end(where: _Slice, shape: list[int]) -> list[int]:
    return [start + size for start, size in zip(where.start, shape, strict=True)]


def _index(where: _Slice, first: list[int], end: list[int]) -> tuple[slice, ...]:
    return tuple(slice(low - start, high - start) for start, low, high in zip(where.start, first, end, strict=True))


def _misfit(folder: Path, name: str) -> ConfigError:
    return ConfigError(
        f"{folder} is another model's checkpoint: the two differ in {name}. "
        "Restore the model that model.name held, or set another output_dir."
    )
