"""Length-prefixed msgpack messages over a socket pair."""

import struct
from collections.abc import AsyncIterator
from typing import Any, Generic, TypeVar

import anyio
import msgspec
from anyio.abc import ByteStream

from orchestrator.wakeup import Wakeup

_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 18
_CLOSED = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError)

T = TypeVar("T")


class Outbox(Generic[T]):
    """Takes messages without waiting, and sends those of one turn of the loop in one write.

    It holds a few messages for each open rollout and group at most, so the scheduler's bounds are its bound.
    """

    def __init__(self) -> None:
        self._pending = bytearray()
        self._encoder = msgspec.msgpack.Encoder()
        self._wakeup = Wakeup()

    def put(self, message: T) -> None:
        payload = self._encoder.encode(message)
        self._pending += _LENGTH.pack(len(payload))
        self._pending += payload
        self._wakeup.notify()

    async def flush(self, stream: ByteStream) -> None:
        pending, self._pending = self._pending, bytearray()
        await stream.send(bytes(pending))

    async def pump(self, stream: ByteStream) -> None:
        """Send until the other side is gone."""
        try:
            while True:
                await self._wakeup.until(lambda: self._pending)
                await self.flush(stream)
        except _CLOSED:
            return


async def receive(stream: ByteStream, kind: Any) -> AsyncIterator[Any]:
    """Messages of a type, until the other side is gone."""
    decoder, buffer = msgspec.msgpack.Decoder(kind), bytearray()
    while True:
        try:
            buffer += await stream.receive(_READ_BYTES)
        except _CLOSED:
            return
        start = 0
        while len(buffer) - start >= _LENGTH.size:
            end = start + _LENGTH.size + _LENGTH.unpack_from(buffer, start)[0]
            if end > len(buffer):
                break
            yield decoder.decode(buffer[start + _LENGTH.size : end])
            start = end
        del buffer[:start]
