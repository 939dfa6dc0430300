"""The worker's web server: Starlette under uvicorn, on the worker's own event loop."""

import asyncio
import contextvars
import socket
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import msgspec
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import request_response
from starlette.types import Receive

from contracts import limits
from orchestrator.worker.envs.agents.protocol import TOO_LONG, Json, Refusal, RequestError
from orchestrator.worker.envs.agents.routes import protocol_at
from orchestrator.worker.envs.interface import LimitError

BODY_TIMEOUT_S = 120.0
_KEEP_ALIVE_S = 600  # longer than any client's, so that no request meets a closing connection

Handler = Callable[[Request, bytes], Coroutine[Any, Any, Response]]  # of a request and its whole body
T = TypeVar("T")

_serving: set[asyncio.Task[None]] = set()


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


def serve(handler: Handler, host: str, port: int) -> int:
    """Serve until the event loop ends. Returns the port."""
    listener = socket.create_server((host, port), backlog=socket.SOMAXCONN)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    options: dict[str, Any] = {"ws": "none", "lifespan": "off", "log_config": None, "access_log": False}
    config = uvicorn.Config(request_response(partial(_handle, handler)), timeout_keep_alive=_KEEP_ALIVE_S, **options)
    # In a context of its own, since it outlives the rollout that happened to start it.
    task = asyncio.create_task(_Server(config).serve([listener]), context=contextvars.Context())
    _serving.add(task)
    task.add_done_callback(_serving.discard)
    return int(listener.getsockname()[1])


def json_response(body: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def refusal_of(error: Exception) -> Refusal:
    if isinstance(error, RequestError):
        return Refusal(error.status, error.code, str(error))
    if isinstance(error, LimitError):  # agents know this code and these words, and stop or shorten their history
        return Refusal(400, TOO_LONG, f"This is beyond the maximum context length: {error}")
    # The policy has noted the failure, and has retried what can be. A 5xx would only be retried again.
    return Refusal(400, "call_failed", f"{type(error).__name__}: {error}")


async def _handle(handler: Handler, request: Request) -> Response:
    try:
        return await unless_disconnected(handler(request, await _read(request)), request.receive)
    except ClientDisconnect:
        return Response()
    except Exception as error:
        refusal = refusal_of(error)
        return json_response(protocol_at(request.scope["path"]).error(refusal), refusal.status)


async def _read(request: Request) -> bytes:
    """Starlette's `max_body_size` refuses in plain text, which names no key and which agents' clients can't read."""
    mib, body = limits.in_force.request_mib, bytearray()

    def check(size: float) -> None:
        if size > mib * limits.MIB:
            raise RequestError(f"The request {limits.too_large('request_mib', mib)}", 413, "request_too_large")

    check(float(request.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for part in request.stream():
                body += part
                check(len(body))
    except TimeoutError:
        message = f"The request's body did not arrive within {BODY_TIMEOUT_S:g} s."
        raise RequestError(message, 408, "request_timeout") from None
    return bytes(body)


async def unless_disconnected(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """Starlette would let it run on, and a call that its agent gave up would be trained on."""
    answer, disconnect = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        answer.cancel()
    if not answer.done():
        raise ClientDisconnect
    return answer.result()
