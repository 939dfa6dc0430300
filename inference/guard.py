"""What stands in front of either server: the run's key, and the limits of a request.

Whatever is not listed here as open needs the key. vLLM loads a copy of this file, perhaps in another virtual
environment, so it imports the standard library only.
"""

import asyncio
import hmac
import ipaddress
import json
import os
from collections.abc import Awaitable, Callable, MutableMapping
from itertools import accumulate
from typing import Any, NamedTuple

_VARIABLE = "INFLIGHT_GUARD"
_KEY_VARIABLE = "INFLIGHT_GUARD_KEY"
BODY_TIMEOUT_S = 120.0

_ALWAYS_OPEN = frozenset({"/health"})
_GENERATING = {"/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"}
_OPEN_ON_LOOPBACK = _ALWAYS_OPEN | _GENERATING | {"/v1/models", "/metrics"}
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes, 1 and -1
_NO_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]


class Rules(NamedTuple):
    key: str
    # The defaults serve a vLLM that its user starts with nothing but the key.
    host: str = "0.0.0.0"  # that the server listens on
    request_mib: float = 64
    nesting: int = 64

    def as_variables(self) -> dict[str, str]:
        """For the environment of vLLM, which passes its middleware nothing but the app."""
        return {_KEY_VARIABLE: self.key, _VARIABLE: json.dumps(self[1:])}


class _RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Guard:
    """ASGI middleware."""

    def __init__(self, app: App, rules: Rules | None = None) -> None:
        rules = rules or Rules(os.environ.get(_KEY_VARIABLE, ""), *json.loads(os.environ.get(_VARIABLE, "[]")))
        if not rules.key:
            raise ValueError(f"the server has no key to ask for: set {_KEY_VARIABLE}")
        self._app = app
        self._rules = rules
        self._open = _OPEN_ON_LOOPBACK if is_loopback(rules.host) else _ALWAYS_OPEN

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        admitted = scope["type"] == "lifespan" or scope["path"] in self._open or self._has_key(scope)
        if scope["type"] != "http":
            await (self._app(scope, receive, send) if admitted else send({"type": "websocket.close", "code": 1008}))
            return
        try:
            if not admitted:
                raise _RefusalError(401, "This route needs the run's key. Send the header `Authorization: Bearer KEY`.")
            unread = [await self._whole_request(scope, receive)]
        except _RefusalError as refusal:
            await _refuse(refusal, send)
            return

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        if unread[0]["type"] == "http.request":  # or its client has hung up
            await self._app(scope, receive_again, send)

    def _has_key(self, scope: Message) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key, self._rules.key.encode())

    async def _whole_request(self, scope: Message, receive: Receive) -> Message:
        if (announced := dict(scope["headers"]).get(b"content-length", b"")).isdigit():
            self._check_size(float(announced))
        try:
            message = await asyncio.wait_for(self._read(receive), BODY_TIMEOUT_S)
        except asyncio.TimeoutError:  # noqa: UP041 (vLLM's Python may be 3.10)
            raise _RefusalError(408, f"The request's body did not arrive within {BODY_TIMEOUT_S:g} s.") from None
        if _nests_beyond(message.get("body", b""), most := self._rules.nesting):
            raise _RefusalError(
                400, f"The request is nested deeper than limits.nesting = {most} levels. Flatten it, or raise that."
            )
        return message

    async def _read(self, receive: Receive) -> Message:
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            self._check_size(len(body))
            if not message.get("more_body"):
                return {**message, "body": bytes(body)}
        return message

    def _check_size(self, size: float) -> None:
        if size > (mib := self._rules.request_mib) * 2**20:
            raise _RefusalError(
                413, f"The request is larger than limits.request_mib = {mib:g} MiB. Shorten it, or raise that."
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _nests_beyond(body: bytes, most: int) -> bool:
    """Counts the brackets outside JSON strings, since a parser would recurse into them."""
    if body.count(b"[") + body.count(b"{") <= most:
        return False
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NO_STRUCTURE)
    steps = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    return any(map(most.__lt__, accumulate(memoryview(steps).cast("b"))))


async def _refuse(refusal: _RefusalError, send: Send) -> None:
    headers, kind = [(b"content-type", b"application/json")], "BadRequestError"
    if refusal.status == 401:
        headers, kind = [*headers, (b"www-authenticate", b"Bearer")], "AuthenticationError"
    error = {"message": str(refusal), "type": kind, "param": None, "code": refusal.status}
    await send({"type": "http.response.start", "status": refusal.status, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps({"error": error}).encode()})
