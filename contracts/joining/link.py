"""Messages between the orchestrator and a member, over a WebSocket.

They go as one stream, in pieces. So all that one turn of the loop says is sent at once, and a long message on a slow
link is no silence.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any

import anyio
import msgspec
from websockets.asyncio.connection import Connection
from websockets.exceptions import ConnectionClosed

from contracts.joining.messages import Dismissed
from inflight_common.errors import leaf_errors
from inflight_common.framing import append_frame, take_frames

FILE_PIECE_BYTES = 2**18
MOST_MESSAGE_BYTES = 2**30  # a group may hold images, and a worker's first message has a hash of each example
_PIECE_BYTES = 2**15
_BEATS_IN_TIMEOUT = 10
_LAST_WORDS_S = 2

_silent = logging.Logger("link")  # every failure is reported by whoever used the link
_silent.disabled = True
# For both ends. The library's pings would wait behind the data, and tensors and token ids hardly compress.
OPTIONS: dict[str, Any] = {"compression": None, "ping_interval": None, "max_size": FILE_PIECE_BYTES, "logger": _silent}


class LinkError(Exception):
    """The link is of no more use. A new one may be."""


class DismissalError(Exception):
    def __init__(self, dismissal: Dismissed) -> None:
        self.dismissal = dismissal


class Link:
    def __init__(self, connection: Connection, timeout_s: float) -> None:
        self.connection, self.timeout_s = connection, timeout_s
        self._outgoing, self._incoming = bytearray(), bytearray()
        self._frames = deque[bytearray]()
        self._has_news = asyncio.Event()

    @property
    def backlog(self) -> int:
        """In bytes. The scheduler's bounds hold it down, and the timeout ends a link that takes nothing."""
        return len(self._outgoing)

    def put(self, message: object) -> None:
        append_frame(self._outgoing, message)
        self._has_news.set()

    async def receive(self, kind: Any) -> Any:
        try:
            while not self._frames:
                async with asyncio.timeout(self.timeout_s):
                    self._incoming += await self.connection.recv(decode=False)
                self._frames += take_frames(self._incoming, MOST_MESSAGE_BYTES)
            message = _decoder(kind).decode(self._frames.popleft())
        except TimeoutError:
            raise LinkError(f"nothing came for {self.timeout_s:g} s (cluster.link_timeout_s)") from None
        except ConnectionClosed:
            raise LinkError("the connection was closed") from None
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise LinkError(f"a message can't be read: {error}") from None
        if isinstance(message, Dismissed):
            raise DismissalError(message)
        return message

    @asynccontextmanager
    async def sending(self) -> AsyncIterator[None]:
        """Leaving the block sends what is left, if that is quick, and closes the connection."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_sending)
                yield
                tasks.cancel_scope.cancel()
        finally:
            with anyio.move_on_after(_LAST_WORDS_S, shield=True), suppress(ConnectionClosed):
                while self._outgoing:
                    await self._send_piece()
                await self.connection.close()
            self.connection.transport.abort()

    async def _keep_sending(self) -> None:
        """An empty piece is the heartbeat. A closed connection is for `receive` to find, after the last message."""
        with suppress(ConnectionClosed, TimeoutError):
            while True:
                if not self._outgoing:
                    self._has_news.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(min(1, self.timeout_s / _BEATS_IN_TIMEOUT)):
                            await self._has_news.wait()
                # The kernel makes room only once much of its buffer has left, which a slow link is slow to do.
                async with asyncio.timeout(self.timeout_s * _BEATS_IN_TIMEOUT):
                    await self._send_piece()
        self.connection.transport.abort()

    async def _send_piece(self) -> None:
        piece = bytes(self._outgoing[:_PIECE_BYTES])
        del self._outgoing[:_PIECE_BYTES]
        await self.connection.send(piece)


def dismissal_in(errors: BaseExceptionGroup[DismissalError]) -> Dismissed:
    return next(each.dismissal for each in leaf_errors(errors) if isinstance(each, DismissalError))


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind | Dismissed)
