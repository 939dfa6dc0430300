"""A JSON server on a loopback port, on the worker's own event loop."""

import asyncio
import contextvars
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import msgspec
import uvicorn

from contracts import limits

BODY_TIMEOUT_S = 120.0
_KEEP_ALIVE_S = 600  # longer than any client's, so that no request meets a closing connection

Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
App = Callable[[Event, Receive, Send], Awaitable[None]]
Handler = Callable[["Request"], Coroutine[Any, Any, "Response"]]

_serving: set[asyncio.Task[None]] = set()


@dataclass(frozen=True, slots=True)
class Request:
    method: str
    path: str
    headers: dict[str, str]  # by lower-case name
    body: bytes


@dataclass(frozen=True, slots=True)
class Response:
    body: bytes
    status: int = 200
    content_type: str = "application/json"


def refusal(status: int, code: str, message: str) -> Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return Response(msgspec.json.encode({"error": error}), status)


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


async def serve(app: App, host: str = "127.0.0.1", port: int = 0) -> int:
    """Serve an ASGI app until the event loop ends. Returns its port."""
    listener = socket.create_server((host, port), backlog=socket.SOMAXCONN)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    options: dict[str, Any] = {"ws": "none", "lifespan": "off", "log_config": None, "access_log": False}
    config = uvicorn.Config(app, interface="asgi3", timeout_keep_alive=_KEEP_ALIVE_S, **options)
    # In a context of its own, since it outlives the rollout that happened to start it.
    task = asyncio.create_task(_Server(config).serve([listener]), context=contextvars.Context())
    _serving.add(task)
    task.add_done_callback(_serving.discard)
    return int(listener.getsockname()[1])


def handling(handler: Handler) -> App:
    """An ASGI app. It cancels `handler` if the client hangs up."""

    async def app(scope: Event, receive: Receive, send: Send) -> None:
        if response := await _response(handler, scope, receive):
            length = b"%d" % len(response.body)
            fields = [(b"content-type", response.content_type.encode()), (b"content-length", length)]
            await send({"type": "http.response.start", "status": response.status, "headers": fields})
            await send({"type": "http.response.body", "body": response.body})

    return app


async def _response(handler: Handler, scope: Event, receive: Receive) -> Response | None:
    """None if the client has hung up."""
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
    mib, announced = limits.in_force.request_mib, float(headers.get("content-length", 0))
    body, more = bytearray(), True
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            while (fits := max(announced, len(body)) <= mib * limits.MIB) and more:
                event = await receive()
                if event["type"] == "http.disconnect":
                    return None
                body += event["body"]
                more = event["more_body"]
    except TimeoutError:
        return refusal(408, "request_timeout", f"The request's body did not arrive within {BODY_TIMEOUT_S:g} s.")
    if not fits:
        return refusal(413, "request_too_large", f"The request {limits.too_large('request_mib', mib)}")
    answer = asyncio.create_task(handler(Request(scope["method"], scope["path"], headers, bytes(body))))
    hang_up = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        hang_up.cancel()
        answer.cancel()
    return answer.result() if answer.done() else None
