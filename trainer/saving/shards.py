"""Tensors as safetensors files that any number of ranks can load.

A file holds slices of some tensors, as they lie in one rank's memory. Its metadata says where each slice belongs.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from inflight_common.errors import ConfigError
from trainer.world import World

FILE_BYTES = 2**28  # a rank copies only one file's tensors to the host at a time


class _Slice(msgspec.Struct):
    shape: list[int]  # of the whole tensor
    start: list[int]


_File = dict[str, tuple[Tensor, _Slice]]


def save_shards(tensors: Mapping[str, Tensor], folder: Path, world: World) -> Iterator[Path]:
    """Write this rank's files, and yield each as it is written."""
    for number, file in enumerate(_own_files(tensors, world)):
        path = folder / f"shard_{world.rank}{f'_{number}' if number else ''}.safetensors"
        slices = msgspec.json.encode({name: where for name, (_, where) in file.items()}).decode()
        save_file({name: piece.contiguous() for name, (piece, _) in file.items()}, path, {"slices": slices})
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private
        yield path


def _own_files(tensors: Mapping[str, Tensor], world: World) -> list[_File]:
    files, room = list[_File](), 0
    for name, tensor in tensors.items():
        for piece, where in _own_pieces(tensor, world):
            if piece.nbytes > room:
                files.append({})
                room = FILE_BYTES
            files[-1][name] = piece, where
            room -= piece.nbytes
    return files


def _own_pieces(tensor: Tensor, world: World) -> Iterator[tuple[Tensor, _Slice]]:
    """Views, of which no two fit one file. Under hybrid sharding the nodes hold the same rows, so they divide them."""
    local, where = _local(tensor)
    copy, copies = (world.copy, world.copies) if isinstance(tensor, DTensor) else (world.rank, 1)
    if copy >= copies or not local.numel():
        return
    if not local.ndim:
        yield local, where
        return
    first, end = (len(local) * each // copies for each in (copy, copy + 1))
    rows = max(FILE_BYTES * len(local) // local.nbytes, 1)
    for row in range(first, end, rows):
        yield local[row : min(row + rows, end)], _Slice(where.shape, [where.start[0] + row, *where.start[1:]])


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
