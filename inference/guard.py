"""The run's key, in front of either server. Whatever is not listed here as open needs it.

vLLM loads a copy of this file, perhaps in another virtual environment, so it imports the standard library only.
"""

import hmac
import ipaddress
import json
import os
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

KEY_VARIABLE = "INFLIGHT_GUARD_KEY"
HOST_VARIABLE = "INFLIGHT_GUARD_HOST"

_ALWAYS_OPEN = frozenset({"/health"})
_OPEN_ON_LOOPBACK = _ALWAYS_OPEN | {"/v1/chat/completions", "/v1/completions", "/v1/models", "/tokenize", "/metrics"}
_REFUSAL = {
    "message": "This route needs the run's key. Send the header `Authorization: Bearer KEY`.",
    "type": "AuthenticationError",
    "param": None,
    "code": 401,
}

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]


class KeyGuard:
    """ASGI middleware for a server listening on `host`. vLLM passes only `app`: the rest is then in the environment."""

    def __init__(self, app: App, key: str | None = None, host: str | None = None) -> None:
        self._app = app
        self._key = (key or os.environ.get(KEY_VARIABLE, "")).encode()
        if not self._key:
            raise ValueError(f"the server has no key to ask for: set {KEY_VARIABLE}")
        self._open = _OPEN_ON_LOOPBACK if is_loopback(host or os.environ.get(HOST_VARIABLE, "")) else _ALWAYS_OPEN

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in self._open or self._has_key(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            headers = [(b"content-type", b"application/json"), (b"www-authenticate", b"Bearer")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": json.dumps({"error": _REFUSAL}).encode()})
        else:
            await send({"type": "websocket.close", "code": 1008})

    def _has_key(self, scope: Message) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key, self._key)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
