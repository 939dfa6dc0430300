"""Sharded tensors through `torch.distributed.checkpoint`, in its safetensors storage. Any number of ranks can load.

`async_save` would first copy a rank's whole state to the host, so the writer's thread calls `save` on the live tensors.
"""

import json
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.futures import Future

from inflight_common.errors import ConfigError
from inflight_models.families import text_name
from trainer.world import World

FORMAT = 2
FILE_BYTES = 2**28  # a rank copies only one file's tensors to the host at a time

_File = dict[str, tuple[Tensor, list[int]]]  # slices, each with its offsets in the whole tensor


def save_shards(tensors: Mapping[str, Tensor], folder: Path, world: World, on_file: Callable[[Path], None]) -> None:
    """All ranks call it. What several hold, only one writes. `on_file` gets each of this rank's files, once written."""
    writer = _ShardWriter(folder, on_file)
    with _plain_errors():
        dcp.save(dict(tensors), storage_writer=writer, process_group=world.host_group, no_dist=world.size == 1)


def load_shards(tensors: Mapping[str, Tensor], folder: Path, version: int, frozen: Collection[str] = ()) -> None:
    """Fill each tensor in place, reading only what this rank holds.

    Earlier releases stored the `frozen` towers of Gemma 3, unchanged, and Qwen3.5 under the names of its text model.
    """
    reader = (_Format1Reader if version == 1 else dcp.HuggingFaceStorageReader)(str(folder))
    stored = {(name, getattr(each, "size", None)) for name, each in reader.read_metadata().state_dict_metadata.items()}
    stored = {(name, size) for name, size in stored if not any(f"/{tower}." in name for tower in frozen)}
    spelled = {text_name(name): name for name, _ in stored}
    tensors = {spelled.get(text_name(name), name): tensor for name, tensor in tensors.items()}
    if differing := stored ^ {(name, tensor.shape) for name, tensor in tensors.items()}:
        raise ConfigError(
            f"{folder} is another model's checkpoint: the two differ in {min(differing)[0]}. "
            "Restore the model that model.name held, or set another output_dir."
        )
    with _plain_errors():
        dcp.load(dict(tensors), storage_reader=reader, no_dist=True)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps the ranks' errors, a full disk among them, in one that is no `Exception`."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # its answer to `no_dist`
    try:
        yield
    except dcp.CheckpointException as error:
        raise error.failures[min(error.failures)][0] from error


class _ShardWriter(dcp.HuggingFaceStorageWriter):
    """Writes the same files straight from the tensors. torch builds each in memory first, twice, holding the GIL."""

    def __init__(self, folder: Path, on_file: Callable[[Path], None]) -> None:
        super().__init__(str(folder), save_distributed=True)
        self._folder, self._on_file = folder, on_file

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[Any]:
        for number, file in enumerate(_files(plan, planner)):
            path = self._folder / f"shard_{self.rank}{f'_{number}' if number else ''}.safetensors"
            places = json.dumps({name: {"saved_offsets": offsets} for name, (_, offsets) in file.items()})
            header = {"DCP_SHARDING_INFO": places, "DCP_VERSION": "1.0", "format": "pt"}
            save_file({name: piece.contiguous() for name, (piece, _) in file.items()}, path, header)
            self._on_file(path)
        written = Future[Any]()
        written.set_result([])  # a sharded save has no index to build from them
        return written


def _files(plan: dcp.SavePlan, planner: Any) -> list[_File]:
    files, room = list[_File](), 0
    for item in plan.items:
        for piece, offsets in _slices(planner.resolve_data(item), list(item.index.offset or [])):
            if piece.nbytes > room:
                files.append({})
                room = FILE_BYTES
            files[-1][item.index.fqn] = piece, offsets
            room -= piece.nbytes
    return files


def _slices(shard: Tensor, offsets: list[int]) -> Iterator[tuple[Tensor, list[int]]]:
    """Views, of which no two fit one file."""
    if not shard.ndim:
        yield shard, offsets
    elif shard.numel():
        rows = max(FILE_BYTES * len(shard) // shard.nbytes, 1)
        for row in range(0, len(shard), rows):
            yield shard[row : row + rows], [offsets[0] + row, *offsets[1:]]


class _Format1Reader(dcp.HuggingFaceStorageReader):
    """The files of format 1 differ only in how their headers say where each slice belongs."""

    def read_metadata(self) -> dcp.Metadata:
        tensors, files = dict[str, Any](), {}
        for path in Path(self.path).glob("shard_*.safetensors"):
            with safe_open(path, "pt") as file:
                for name, where in json.loads(file.metadata()["slices"]).items():
                    start, size = torch.Size(where["start"]), torch.Size(file.get_slice(name).get_shape())
                    whole = dcp.TensorStorageMetadata(TensorProperties(), torch.Size(where["shape"]), [])
                    tensors.setdefault(name, whole).chunks.append(dcp.ChunkStorageMetadata(start, size))
                    files[MetadataIndex(name, start)] = SimpleNamespace(relative_path=path)
        return dcp.Metadata(tensors, storage_data=files)
