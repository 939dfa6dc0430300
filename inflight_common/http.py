"""HTTP/1.1 for thousands of requests at once: a connection for each, kept for the next.

It serves the inference servers only. aiohttp would add a tenth to a rollout's CPU time, and httpx's pool grows with the
square of its connections. Parsing is left to httptools.
"""

import asyncio
import socket
import ssl
import sys
import time
import zlib
from collections import defaultdict, deque
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import NamedTuple, Self, cast
from urllib.parse import quote, urljoin, urlsplit

import httptools

from inflight_common.errors import ConfigError

KEEP_ALIVE_S = 4  # uvicorn, under both servers, closes an idle connection after 5
MAX_REPLY_BYTES = 2**30  # a million tokens with their log-probabilities take a tenth of it
_CONNECT_TIMEOUT_S = 30
_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
_MAX_REDIRECTS = 20
_REDIRECTS = (301, 302, 303, 307, 308)
# A call may be silent for minutes. Probes keep a NAT from forgetting it, and find a vanished host within 90 s.
_TCP_KEEP_ALIVE = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, getattr(socket, "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"), 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 6),
)

Answer = tuple[int, bytes]  # the status and the body


class TransportError(Exception):
    """No whole reply came."""


class ConnectError(TransportError):
    """The request never reached the server."""


class _Origin(NamedTuple):
    secure: bool
    host: str
    port: int


class _Response(NamedTuple):
    status: int
    headers: dict[bytes, bytes]  # by lower-case name
    body: bytes


class Connections:
    """A request has no deadline of its own for the reply: its caller's deadline ends it."""

    def __init__(self, key: str = "", loopback: str | None = None) -> None:
        """`loopback` is the host to connect to in place of this one, for addresses that another host has given."""
        self._key, self._loopback = key, loopback
        self._idle: dict[_Origin, deque[tuple[float, _Connection]]] = defaultdict(deque)  # the latest last

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop()[1].transport.abort()

    async def post(self, url: str, body: bytes, headers: bytes = b"") -> Answer:
        return await self.request("POST", url, body, headers=headers)

    async def request(self, method: str, url: str, body: bytes = b"", key: str = "", headers: bytes = b"") -> Answer:
        """Cancelling this closes the connection, which stops the request on the server. `headers` are whole lines."""
        key = key or self._key
        for _ in range(_MAX_REDIRECTS + 1):
            origin, head = _prepare(method, url, key)
            response = await self._send(origin, b"%b%d\r\n%b\r\n%b" % (head, len(body), headers, body))
            if response.status not in _REDIRECTS or b"location" not in response.headers:
                return response.status, _decompressed(response)
            try:
                url = urljoin(url, response.headers[b"location"].decode())
                if _prepare(method, url, "")[0] != origin:
                    key = ""  # for good, or the other origin could aim it at any route of the first
            except (ConfigError, ValueError):
                raise TransportError("the server redirects to something that is no HTTP address") from None
            if response.status == 303:
                method, body = "GET", b""
        raise TransportError(f"the server redirected more than {_MAX_REDIRECTS} times")

    async def _send(self, origin: _Origin, request: bytes) -> _Response:
        connection = (reused := self._reuse(origin)) or await _connect(origin, self._loopback)
        try:
            response = await connection.exchange(request)
        except TransportError as error:
            if not reused or reused.received:
                raise
            try:  # the server may have closed it as idle, just as we wrote
                connection = await _connect(origin, self._loopback)
            except ConnectError:
                raise error from None  # the request may have reached the server, and even have ended it
            response = await connection.exchange(request)
        if not connection.transport.is_closing():
            self._idle[origin].append((time.monotonic(), connection))
        return response

    def _reuse(self, origin: _Origin) -> "_Connection | None":
        idle = self._idle[origin]
        while idle and time.monotonic() - idle[0][0] > KEEP_ALIVE_S:
            idle.popleft()[1].transport.abort()
        while idle:
            connection = idle.pop()[1]
            if not connection.transport.is_closing():
                return connection
        return None


@lru_cache(maxsize=4096)
def _prepare(method: str, url: str, key: str) -> tuple[_Origin, bytes]:
    """Where a request goes, and its start up to the value of its Content-Length."""
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("the server's key holds a line break or a character beyond ASCII. Export it again.")
    try:
        parts = urlsplit(url)
        secure = {"http": False, "https": True}[parts.scheme]
        origin = _Origin(secure, parts.hostname or "", parts.port or (443 if secure else 80))
        host = parts.netloc.rpartition("@")[2].encode("idna").decode()
        if not origin.host:
            raise ValueError
    except (KeyError, ValueError):
        raise ConfigError(f"{url!r} is no server's address. Write it as http://host:port/v1.") from None
    path = quote(f"{parts.path or '/'}?{parts.query}".removesuffix("?"), safe="/%:@!$&'()*+,;=?")
    authorization = f"Authorization: Bearer {key}\r\n" if key else ""
    return origin, (
        f"{method} {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: inflight-rl\r\n{authorization}"
        "Accept-Encoding: gzip\r\nContent-Type: application/json\r\nContent-Length: "
    ).encode()


def _decompressed(response: _Response) -> bytes:
    if not response.body or response.headers.get(b"content-encoding", b"").lower() != b"gzip":
        return response.body
    gzip = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    with suppress(zlib.error):
        body = gzip.decompress(response.body, MAX_REPLY_BYTES)
        if gzip.eof and not gzip.unused_data:
            return body
    raise TransportError(f"the reply's gzip is damaged, or holds more than {MAX_REPLY_BYTES} bytes")


async def _connect(origin: _Origin, loopback: str | None) -> "_Connection":
    loop, tls = asyncio.get_running_loop(), _tls() if origin.secure else None
    host = loopback if loopback and origin.host in _LOOPBACK_HOSTS else origin.host
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            _, connection = await loop.create_connection(partial(_Connection, loop), host, origin.port, ssl=tls)
    except OSError as error:
        raise ConnectError(f"could not connect: {str(error) or 'timed out'}") from None
    return connection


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
        self._answer: asyncio.Future[_Response] | None = None
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        self.received = 0  # bytes, since the latest request
        self._ends_at_close = False

    async def exchange(self, request: bytes) -> _Response:
        if self.transport.is_closing():
            raise TransportError("the server closed the connection")
        self._answer, self.received = self._loop.create_future(), 0
        try:
            self.transport.write(request)
            return await self._answer
        except BaseException:
            self.transport.abort()
            raise

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        with suppress(OSError):  # the peer may have reset it already, which the exchange reports
            for option in _TCP_KEEP_ALIVE:
                transport.get_extra_info("socket").setsockopt(*option)

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        if self._answer is None or self.received > MAX_REPLY_BYTES:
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

    def on_message_begin(self) -> None:
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._ends_at_close = not (b"content-length" in self._headers or b"transfer-encoding" in self._headers)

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
            answer.set_result(_Response(self._parser.get_status_code(), self._headers, b"".join(body)))

    def _fail(self, reason: str) -> None:
        answer, self._answer, self._body = self._answer, None, []
        if answer and not answer.done():
            answer.set_exception(TransportError(reason))
        self.transport.abort()
