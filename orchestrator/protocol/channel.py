"""Length-prefixed msgpack messages over a socket pair.

Every rollout crosses it twice, so it uses asyncio's streams: anyio's take two turns of the loop for a read or a write.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from inflight_common.framing import append_frame, take_frames

_READ_BYTES = 1 << 18  # at a time, so that a flood of long rollouts can't hold the loop

T = TypeVar("T")


class Stream(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def aclose(self) -> None:
        """At once: what is not sent yet is lost."""
        self.writer.transport.abort()
        await asyncio.sleep(0)  # the loop closes the socket in its next turn


async def connect(end: socket.socket) -> Stream:
    return Stream(*await asyncio.open_unix_connection(sock=end, limit=_READ_BYTES))


class Outbox(Generic[T]):
    """Takes messages without waiting, and sends those of one turn of the loop in one write.

    It holds a few messages for each open rollout and group at most, so the scheduler's bounds are its bound.
    """

    def __init__(self) -> None:
        self.count = 0  # of messages so far
        self._pending = bytearray()
        self._stream: Stream | None = None

    def put(self, message: T) -> None:
        if self._stream and not self._pending:
            asyncio.get_running_loop().call_soon(self._send, self._stream)
        self.count += 1
        append_frame(self._pending, message)

    async def flush(self, stream: Stream) -> None:
        """Returns once all that was put has left this process."""
        stream.writer.transport.set_write_buffer_limits(0)
        self._send(stream)
        with suppress(OSError):
            await stream.writer.drain()

    async def pump(self, stream: Stream) -> None:
        """Send until cancelled."""
        self._stream = stream
        try:
            self._send(stream)
            await asyncio.Future()
        finally:
            self._stream = None

    def _send(self, stream: Stream) -> None:
        pending, self._pending = self._pending, bytearray()
        if not stream.writer.is_closing():
            stream.writer.write(pending)


async def receive(stream: Stream, kind: Any) -> AsyncIterator[Any]:
    """Messages of a type, until the other side is gone."""
    decoder, buffer = msgspec.msgpack.Decoder(kind), bytearray()
    with suppress(OSError):
        while data := await stream.reader.read(_READ_BYTES):
            buffer += data
            for frame in take_frames(buffer):
                yield decoder.decode(frame)
