"""HTTP/1.1 for thousands of requests at once: a connection for each, kept for the next.

General clients spend more on a request than the whole rest of a rollout does, and httpx's pool grows with the square
of its connections. Ours sends one kind of request to servers that we know, and leaves the parsing to httptools.
"""

import asyncio
import ssl
import time
from collections import deque
from contextlib import suppress
from functools import cache, partial
from typing import Self, cast
from urllib.parse import quote, urlsplit

import httptools

from inflight_common.errors import ConfigError

KEEP_ALIVE_S = 4  # uvicorn, under both servers, closes an idle connection after 5
MAX_REPLY_BYTES = 2**30  # a million tokens with their log-probabilities take a tenth of it
_CONNECT_TIMEOUT_S = 30

Answer = tuple[int, bytes]  # the status and the body


class TransportError(Exception):
    """No whole reply came."""


class ConnectError(TransportError):
    """The request never reached the server."""


class Connections:
    """A request has no deadline of its own for the reply: its caller's deadline ends it."""

    def __init__(self, key: str = "") -> None:
        self._key = key
        self._targets: dict[tuple[str, str, str], _Target] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for target in self._targets.values():
            target.close_idle(for_s=-1)

    async def post(self, url: str, body: bytes, headers: bytes = b"") -> Answer:
        return await self.request("POST", url, body, headers=headers)

    async def request(self, method: str, url: str, body: bytes = b"", key: str = "", headers: bytes = b"") -> Answer:
        """Cancelling this closes the connection, which stops the request on the server. `headers` are whole lines."""
        if (target := self._targets.get((method, url, key))) is None:
            target = self._targets[method, url, key] = _Target(method, url, key or self._key)
        connection = target.reuse() or await target.connect()
        try:
            answer = await connection.exchange(b"%b%d\r\n%b\r\n%b" % (target.head, len(body), headers, body))
        except BaseException:
            connection.transport.abort()
            raise
        target.keep(connection)
        return answer


class _Target:
    """One route of one server, and its idle connections, the latest last."""

    def __init__(self, method: str, url: str, key: str) -> None:
        if not (key.isascii() and key.isprintable()):
            raise ConfigError("the server's key holds a line break or a character beyond ASCII. Export it again.")
        try:
            parts = urlsplit(url)
            self._secure = {"http": False, "https": True}[parts.scheme]
            self._host, self._port = parts.hostname or "", parts.port or (443 if self._secure else 80)
            host = parts.netloc.rpartition("@")[2].encode("idna").decode()
        except (KeyError, ValueError):
            raise ConfigError(f"{url!r} is no server's address. Write it as http://host:port/v1.") from None
        self._idle: deque[tuple[float, _Connection]] = deque()
        path = quote(f"{parts.path or '/'}?{parts.query}".removesuffix("?"), safe="/%:@!$&'()*+,;=?")
        authorization = f"Authorization: Bearer {key}\r\n" if key else ""
        self.head = (
            f"{method} {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: inflight-rl\r\n{authorization}"
            "Content-Type: application/json\r\nContent-Length: "
        ).encode()

    def close_idle(self, for_s: float) -> None:
        while self._idle and time.monotonic() - self._idle[0][0] > for_s:
            self._idle.popleft()[1].transport.abort()

    def reuse(self) -> "_Connection | None":
        self.close_idle(KEEP_ALIVE_S)
        while self._idle:
            connection = self._idle.pop()[1]
            if not connection.transport.is_closing():
                return connection
        return None

    def keep(self, connection: "_Connection") -> None:
        if not connection.transport.is_closing():
            self._idle.append((time.monotonic(), connection))

    async def connect(self) -> "_Connection":
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                tls = _tls() if self._secure else None
                return (await loop.create_connection(partial(_Connection, loop), self._host, self._port, ssl=tls))[1]
        except OSError as error:
            raise ConnectError(f"could not connect: {str(error) or 'timed out'}") from None


@cache
def _tls() -> ssl.SSLContext:
    import httpx  # for its choice of certificates, which follows SSL_CERT_FILE and works on macOS

    return httpx.create_ssl_context()


class _Connection(asyncio.Protocol):
    """The `on_` methods are httptools' callbacks."""

    transport: asyncio.Transport

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._parser = httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[Answer] | None = None
        self._body: list[bytes] = []
        self._received = 0
        self._states_length = self._ends_at_close = False

    def exchange(self, request: bytes) -> asyncio.Future[Answer]:
        if self.transport.is_closing():
            raise TransportError("the server closed the connection")
        self._answer, self._received = self._loop.create_future(), 0
        self.transport.write(request)
        return self._answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._answer is None or self._received > MAX_REPLY_BYTES:
            self._fail(f"the reply is longer than {MAX_REPLY_BYTES} bytes")
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(f"the reply is not HTTP: {error}")

    def connection_lost(self, error: Exception | None) -> None:
        if self._ends_at_close and error is None:
            self._settle()
        self._fail(f"the server closed the connection before its reply was whole{f' ({error})' if error else ''}")
        with suppress(AttributeError):
            del self._parser  # it refers back to us, and would wait for the garbage collector

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self._states_length = True

    def on_headers_complete(self) -> None:
        self._ends_at_close, self._states_length = not self._states_length, False

    def on_body(self, part: bytes) -> None:
        self._body.append(part)

    def on_message_complete(self) -> None:
        self._ends_at_close = False
        if self._parser.get_status_code() >= 200:  # anything less only announces the reply
            self._settle()
            if not self._parser.should_keep_alive():
                self.transport.abort()

    def _settle(self) -> None:
        answer, body, self._answer, self._body = self._answer, self._body, None, []
        if answer and not answer.done():
            answer.set_result((self._parser.get_status_code(), b"".join(body)))

    def _fail(self, reason: str) -> None:
        answer, self._answer, self._body = self._answer, None, []
        if answer and not answer.done():
            answer.set_exception(TransportError(reason))
        self.transport.abort()
