"""The workers' HTTP client, against a socket that says exactly what each test wants."""

import asyncio
import ssl
import subprocess
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from inflight_common import http
from inflight_common.errors import ConfigError
from inflight_common.http import Connections, TransportError
from testkit.servers import free_port

pytestmark = pytest.mark.anyio

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"


@asynccontextmanager
async def serving(reply, then_close=False, tls=None):
    """Answers each request with `reply`, three bytes at a time."""
    seen = SimpleNamespace(connections=0, requests=asyncio.Queue(), closed=asyncio.Event())

    async def answer(reader, writer):
        seen.connections += 1
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                seen.requests.put_nowait(await reader.readuntil(b"{}"))
                for start in range(0, len(reply), 3):
                    writer.write(reply[start : start + 3])
                    await writer.drain()
                    await asyncio.sleep(0)
                if then_close:
                    break
        writer.close()
        seen.closed.set()

    server = await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls)
    seen.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1/a b"
    try:
        async with asyncio.timeout(60):
            yield seen
    finally:
        server.close()


@pytest.mark.parametrize(
    ("reply", "then_close", "connections"),
    [
        (HELLO, False, 1),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n", False, 1),
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + HELLO, False, 1),
        (OK + b"Connection: close\r\nContent-Length: 5\r\n\r\nhello", False, 2),
        (b"HTTP/1.0 200 OK\r\n\r\nhello", True, 2),
    ],
)
async def test_every_framing_is_read_and_a_connection_is_kept_where_it_may_be(reply, then_close, connections):
    async with serving(reply, then_close) as seen:
        client = Connections("key")
        assert [await client.post(seen.url, b"{}") for _ in range(2)] == [(200, b"hello")] * 2
        request = await seen.requests.get()
    assert seen.connections == connections
    assert request.startswith(b"POST /v1/a%20b HTTP/1.1\r\nHost: 127.0.0.1:")
    assert b"\r\nAuthorization: Bearer key\r\n" in request
    assert request.endswith(b"Content-Length: 2\r\n\r\n{}")


@pytest.mark.parametrize(
    "reply", [b"", OK, HELLO[:-1], OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n", b"SSH-2.0-OpenSSH\r\n"]
)
async def test_half_a_reply_is_never_taken_for_a_whole_one(reply):
    async with serving(reply, then_close=True) as seen:
        with pytest.raises(TransportError):
            await Connections("").post(seen.url, b"{}")


async def test_a_reply_has_a_bound(monkeypatch):
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", len(HELLO) - 1)
    async with serving(HELLO) as seen:
        with pytest.raises(TransportError, match="longer than"):
            await Connections("").post(seen.url, b"{}")


async def test_a_cancelled_request_closes_its_connection():
    async with serving(b"") as seen:
        asking = asyncio.create_task(Connections("").post(seen.url, b"{}"))
        await seen.requests.get()
        asking.cancel()
        await seen.closed.wait()
    assert asking.cancelled()


async def test_a_connection_that_was_idle_for_too_long_is_closed_and_not_used(monkeypatch):
    monkeypatch.setattr(http, "KEEP_ALIVE_S", -1)
    async with serving(HELLO) as seen:
        client = Connections("")
        assert [await client.post(seen.url, b"{}") for _ in range(2)] == [(200, b"hello")] * 2
        await seen.closed.wait()
    assert seen.connections == 2


async def test_a_server_that_is_not_there_is_a_transport_error():
    with pytest.raises(TransportError, match="could not connect"):
        await Connections("").post(f"http://127.0.0.1:{free_port()}/v1", b"{}")


@pytest.mark.parametrize(
    ("url", "key", "fix"),
    [
        ("127.0.0.1:1/v1", "", "http://host:port"),
        ("http://127.0.0.1:port/v1", "", "http://host:port"),
        ("http://127.0.0.1:1/v1", "key\r\n", "Export it again"),
    ],
)
async def test_what_cannot_be_sent_is_named(url, key, fix):
    with pytest.raises(ConfigError, match=fix):
        await Connections(key).post(url, b"{}")


async def test_a_key_goes_only_with_its_own_request_and_leaving_closes_all():
    async with serving(HELLO) as seen:
        async with Connections() as client:
            await client.request("POST", seen.url, b"{}", key="key")
            await client.request("POST", seen.url, b"{}")
        await seen.closed.wait()
    assert [b"Authorization" in seen.requests.get_nowait() for _ in range(2)] == [True, False]


async def test_https_takes_only_a_trusted_certificate(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *options.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setattr(http, "_tls", http._tls.__wrapped__)
    async with serving(HELLO, tls=tls) as seen:
        with pytest.raises(TransportError, match="CERTIFICATE_VERIFY_FAILED"):
            await Connections("").post(seen.url, b"{}")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert await Connections("").post(seen.url, b"{}") == (200, b"hello")
