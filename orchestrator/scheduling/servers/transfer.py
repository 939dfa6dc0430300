"""How published weights reach one server."""

from collections.abc import Awaitable, Callable, Mapping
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


def described(weights: Weights, version: int, path: str) -> StagedWeights:
    if not version:
        return StagedWeights(path, None, {})
    manifest = weights.manifest(version)
    published = {name: checksum.xxh3 for name, checksum in weights.tensor_files(manifest).items()}
    return StagedWeights(path, manifest, published)


async def check_published(weights: Weights, version: int) -> None:
    if version:
        await anyio.to_thread.run_sync(weights.check, version, abandon_on_cancel=True)


class SharedFolder:
    """The server sees the run folder under the same path, so only patches need any work."""

    def __init__(self, weights: Weights, base_model: str, rebuild: Callable[[str], Awaitable[str]]) -> None:
        """`rebuild` has the server make a whole folder of its own from a published one."""
        self._weights, self._rebuild = weights, rebuild
        self._base = str(Path(base_model).absolute()) if Path(base_model).is_dir() else base_model

    async def stage(self, version: int) -> StagedWeights:
        staged = described(self._weights, version, str(self._weights.folder(version)) if version else self._base)
        if staged.manifest and staged.manifest.patch:
            return staged._replace(path=await self._rebuild(staged.path))
        return staged

    async def check(self, version: int) -> None:
        await check_published(self._weights, version)
