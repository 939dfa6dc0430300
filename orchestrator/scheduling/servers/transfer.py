"""How published weights reach one server."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import anyio

from contracts.store.weights import Manifest, Weights


class StagedWeights(NamedTuple):
    path: str  # of a whole model or an adapter, as the server names it
    manifest: Manifest | None  # None for the base model
    checksums: Mapping[str, str]  # of each file of tensors, as it was published


class WeightTransfer(Protocol):
    async def stage(self, version: int) -> StagedWeights:
        """Put a version where the server can load it. The server takes calls meanwhile."""

    async def check(self, version: int) -> None:
        """After a load has failed: raises `CrashError` if the published files are at fault, and not the server."""


class SharedFolder:
    """The server sees the run folder under the same path, so nothing has to move."""

    def __init__(self, weights: Weights, base_model: str) -> None:
        self._weights = weights
        self._base = str(Path(base_model).absolute()) if Path(base_model).is_dir() else base_model

    async def stage(self, version: int) -> StagedWeights:
        if not version:
            return StagedWeights(self._base, None, {})
        weights = self._weights
        return StagedWeights(str(weights.folder(version)), weights.manifest(version), weights.tensor_checksums(version))

    async def check(self, version: int) -> None:
        if version:
            await anyio.to_thread.run_sync(self._weights.check, version, abandon_on_cancel=True)
