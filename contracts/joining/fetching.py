"""The run's files, for a member. All of it blocks, but `fetching`."""

import hashlib
import json
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import anyio
import msgspec
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection, connect

from contracts.config.model import SHIPPED_TEMPLATES
from contracts.joining.address import RunAddress
from contracts.joining.link import LinkError
from contracts.joining.messages import FILES_PATH, Fetch, Shelf, Welcome
from contracts.store import checked_json, checksums
from contracts.store.weights import MANIFEST, Manifest, Published
from inflight_common.errors import DamagedFileError, RunError

_PIECE_S = 60
_LISTING_S = 1800  # the first to ask waits for the base model to be hashed

T = TypeVar("T")


class RemoteFiles(Published):
    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    def manifest(self, version: int) -> Manifest:
        content = b"".join(self._fetch(Fetch(version, MANIFEST)))
        return checked_json.decode(content, Manifest, f"the manifest of step {version}")

    def listing(self, version: Shelf) -> dict[str, checksums.Checksum]:
        content = b"".join(self._fetch(Fetch(version), _LISTING_S))
        found = msgspec.msgpack.decode(content, type=dict[str, checksums.Checksum])
        if any(path.is_absolute() or ".." in path.parts for path in map(PurePosixPath, found)):
            raise DamagedFileError(f"the listing of {version} names a file outside its folder")
        return found

    def copy(self, version: Shelf, name: str, path: Path) -> None:
        with path.open("ab") as file:
            file.writelines(self._fetch(Fetch(version, name, file.tell())))

    def folder(self, shelf: Shelf, scratch: Path, tensors: bool = True) -> Path | None:
        """A copy, unless there is one already. None if the orchestrator's host lacks the files too."""
        wanted = {name: each for name, each in self.listing(shelf).items() if tensors or ".safetensors" not in name}
        folder = scratch / f"{shelf}-{hashlib.sha256(msgspec.json.encode(wanted)).hexdigest()[:12]}"
        if wanted and not folder.exists():
            incoming = folder.with_suffix(".incoming")
            for name, checksum in wanted.items():
                self.copy_checked(shelf, name, checksum, incoming / name)
            incoming.rename(folder)
        return folder if wanted else None

    def _fetch(self, request: Fetch, timeout_s: float = _PIECE_S) -> Iterator[bytes]:
        try:
            self._connection.send(msgspec.msgpack.encode(request))
            while piece := self._connection.recv(timeout_s):
                if isinstance(piece, str):
                    raise DamagedFileError(piece)
                yield piece
        except (ConnectionClosed, TimeoutError) as error:
            raise LinkError(f"a download broke off: {error}") from None


async def fetching(address: RunAddress, work: Callable[[RemoteFiles], T]) -> T:
    """Runs `work` on a thread, with a connection of its own, so that no download holds up the link."""
    opened: list[ClientConnection] = []

    def run() -> T:
        with ExitStack() as stack:
            with address.connecting():
                opened.append(stack.enter_context(connect(**address.arguments(FILES_PATH))))
            try:
                return work(RemoteFiles(opened[0]))
            except OSError as error:
                raise RunError(f"can't keep the run's files on this host: {error}. Make room, or set TMPDIR.") from None

    try:
        return await anyio.to_thread.run_sync(run, abandon_on_cancel=True)
    finally:
        for connection in opened:
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)  # which ends a thread that was abandoned


def local_values(files: RemoteFiles, welcome: Welcome, scratch: Path, tensors: bool) -> dict[str, Any]:
    """The run's config, with this host's copies in place of the files that it names."""
    values: dict[str, Any] = json.loads(welcome.config)
    values["output_dir"], model = str(scratch / "run"), values["model"]
    if folder := files.folder("model", scratch, tensors):
        model.pop("random", None)
        model["name"] = str(folder)
    if model.get("chat_template") not in (None, *SHIPPED_TEMPLATES) and (folder := files.folder("template", scratch)):
        model["chat_template"] = str(next(folder.iterdir()))
    return values
