"""The files that members may fetch: published weights, the base model and the chat template. Only those listed."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import anyio
import msgspec
from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed

from contracts.config.model import ModelConfig
from contracts.joining.link import FILE_PIECE_BYTES
from contracts.joining.messages import Fetch, Shelf
from contracts.store import checksums, files
from contracts.store.weights import Weights
from inflight_common.errors import DamagedFileError

_MODEL_SUFFIXES = {".safetensors", ".json", ".jinja", ".txt", ".model", ".tiktoken"}  # and so no pickle
_IDLE_S = 600  # between two requests, a member may be hashing a large model

_Listed = tuple[Path, Mapping[str, checksums.Checksum]]


class Shelves:
    def __init__(self, model: ModelConfig, weights: Weights) -> None:
        self._model, self._weights = model, weights
        self._checksum = cache(checksums.of_file)  # but not the listing: the model may still be downloading
        self._hashing = anyio.Lock()

    async def answer(self, connection: ServerConnection) -> None:
        with suppress(ConnectionClosed, TimeoutError, msgspec.DecodeError):
            while True:
                with anyio.fail_after(_IDLE_S):
                    request = msgspec.msgpack.decode(await connection.recv(decode=False), type=Fetch)
                try:
                    await self._send(request, connection)
                except (DamagedFileError, OSError) as error:
                    await connection.send(f"on the orchestrator's host, {error}")

    async def _send(self, request: Fetch, connection: ServerConnection) -> None:
        folder, listing = await self._listed(request.shelf)
        if request.name is None:
            await connection.send(msgspec.msgpack.encode(listing))
        elif request.name not in listing:
            raise DamagedFileError(f"{request.shelf} has no such file")
        else:
            with files.expected(path := folder / request.name):
                async with await anyio.open_file(path, "rb") as file:
                    await file.seek(request.offset)
                    while piece := await file.read(FILE_PIECE_BYTES):
                        with anyio.fail_after(_IDLE_S):
                            await connection.send(piece)
        await connection.send(b"")

    async def _listed(self, shelf: Shelf) -> _Listed:
        if isinstance(shelf, int):
            return self._weights.folder(shelf), await anyio.to_thread.run_sync(self._weights.listing, shelf)
        async with self._hashing:
            return await anyio.to_thread.run_sync(self._hash, shelf, abandon_on_cancel=True)

    def _hash(self, shelf: Shelf) -> _Listed:
        template = self._model.chat_template
        paths = _model_files(self._model.name) if shelf == "model" else [Path(template)] if template else []
        return paths[0].parent if paths else Path(), {path.name: self._checksum(path) for path in paths}


def _model_files(name: str) -> list[Path]:
    """None, unless this host has its tensors. A member then takes a hub's model from the hub."""
    from huggingface_hub import try_to_load_from_cache

    config = Path(name, "config.json") if Path(name).is_dir() else try_to_load_from_cache(name, "config.json")
    found = sorted(Path(config).parent.glob("[!.]*")) if isinstance(config, str | os.PathLike) else []
    found = [path for path in found if path.suffix in _MODEL_SUFFIXES and path.is_file()]
    return found if any(path.suffix == ".safetensors" for path in found) else []
