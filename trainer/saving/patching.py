"""Writes a version as patches to the one before, as whole files, or both. Each rank compares only its own files."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from contracts.store import checksums, patches
from contracts.store.weights import PATCH_SUFFIX, Patch
from trainer.saving.writer import BackgroundWriter

_HEADER_LENGTH_BYTES = 8


class Patcher:
    """It keeps this rank's files of the last version in memory. So the first version after a start is whole."""

    def __init__(self, whole_interval: int, writer: BackgroundWriter) -> None:
        self._interval, self._writer = whole_interval, writer
        self._contents: dict[str, patches.Content] = {}
        self._version: int | None = None
        self._whole_version = 0
        self._bytes_since_whole = 0

    def write(
        self, own: Iterable[tuple[str, dict[str, Tensor]]], staged: Path, version: int, whole: bool
    ) -> tuple[Patch | None, bool]:
        """All ranks call it. Returns what the manifest says of the patches, and whether whole files were written.

        A whole version has patches too, so that a server which follows along never has to fetch it.
        """
        found: dict[str, bytes | None] = {}
        for name, tensors in own:
            old = self._contents.get(name)
            new = self._contents[name] = _content(tensors, old)
            found[name] = None if old is None else patches.difference(old, new)
        own_files = {name: (checksums.of_bytes(self._contents[name].data), len(found[name] or b"")) for name in found}
        every = {name: each for part in self._writer.world.all_gather(own_files) for name, each in part.items()}
        patch = None
        if self._version is not None and all(size for _, size in every.values()):
            patch = Patch(self._version, {name: checksum for name, (checksum, _) in sorted(every.items())})
            for name, content in found.items():
                self._write(staged / f"{name}{PATCH_SUFFIX}", content or b"")
        self._version = version
        self._bytes_since_whole += sum(size for _, size in every.values())
        # So a server that starts never needs more than twice the model's size.
        outgrown = self._bytes_since_whole >= sum(checksum.bytes for checksum, _ in every.values())
        if whole := whole or outgrown or not patch or version - self._whole_version >= self._interval:
            self._whole_version, self._bytes_since_whole = version, 0
            for name, array in self._contents.items():
                self._write(staged / name, array.data)
        return patch, whole

    def _write(self, path: Path, content: bytes | memoryview) -> None:
        path.write_bytes(content)
        self._writer.settle(path)


def _content(tensors: dict[str, Tensor], earlier: patches.Content | None) -> patches.Content:
    """The bytes of their file. An `earlier` one gives the layout, since `save` would hold up training's thread."""
    if earlier is None:
        return np.frombuffer(save(tensors, {"format": "pt"}), np.uint8)
    start = _HEADER_LENGTH_BYTES + int.from_bytes(earlier[:_HEADER_LENGTH_BYTES].tobytes(), "little")
    header, content = json.loads(earlier[_HEADER_LENGTH_BYTES:start].tobytes()), np.empty_like(earlier)
    content[:start] = earlier[:start]
    for name, tensor in tensors.items():
        first, end = header[name]["data_offsets"]
        content[start + first : start + end] = tensor.reshape(-1).view(torch.uint8).numpy()
    return content
