"""Server-sent events. A reply is sent whole, once its call has ended: until then it may be made again elsewhere."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from orchestrator.worker.envs.agents.http import refusal_of, unless_disconnected
from orchestrator.worker.envs.agents.protocol import AgentProtocol, Json

QUIET_S = 20.0  # until then an error still has its HTTP status, which agents understand best
KEEP_ALIVE_S = 5.0
_MEDIA_TYPE = "text/event-stream"


async def stream(translation: AgentProtocol, work: Coroutine[Any, Any, Json]) -> Response:
    """`work` gives the whole response."""
    answer = asyncio.create_task(work)
    try:
        await asyncio.wait([answer], timeout=QUIET_S)
    except asyncio.CancelledError:
        answer.cancel()
        raise
    if not answer.done():
        return _SlowStream(translation, answer)
    return Response(_encoded(translation.events(answer.result())), media_type=_MEDIA_TYPE)


class _SlowStream(Response):
    def __init__(self, translation: AgentProtocol, answer: asyncio.Task[Json]) -> None:
        self._translation, self._answer = translation, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                await unless_disconnected(self._send_all(send), receive)
        finally:
            self._answer.cancel()

    async def _send_all(self, send: Send) -> None:
        headers = [(b"content-type", _MEDIA_TYPE.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while not self._answer.done():
            body = _encoded(self._translation.keep_alive()) or b": waiting\n\n"
            await send({"type": "http.response.body", "body": body, "more_body": True})
            await asyncio.wait([self._answer], timeout=KEEP_ALIVE_S)
        try:
            body = _encoded(self._translation.events(self._answer.result()))
        except Exception as error:
            body = _encoded([self._translation.failure_event(refusal_of(error))])
        await send({"type": "http.response.body", "body": body})


def _encoded(events: Iterable[Json | str]) -> bytes:
    stream = bytearray()
    for event in events:
        if isinstance(event, dict) and "type" in event:
            stream += f"event: {event['type']}\n".encode()
        stream += b"data: " + (event.encode() if isinstance(event, str) else msgspec.json.encode(event)) + b"\n\n"
    return bytes(stream)
