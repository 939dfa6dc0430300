"""The workers' HTTP client, against a socket that says exactly what each test wants."""

import asyncio
import gzip
import socket
import ssl
import subprocess
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
import uvloop

from inflight_common import http
from inflight_common.errors import ConfigError
from inflight_common.host.network import free_port
from inflight_common.http import ConnectError, Connections, TransportError

pytestmark = [pytest.mark.anyio, pytest.mark.quick]

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"


@asynccontextmanager
async def serving(*replies, then_close=False, tls=None):
    """Gives the `replies` in turn, and then the last again, three bytes at a time. At None it hangs up."""
    seen = SimpleNamespace(connections=0, requests=asyncio.Queue(), closed=asyncio.Event(), replies=list(replies))

    async def answer(reader, writer):
        seen.connections += 1
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                seen.requests.put_nowait(head + await reader.readexactly(int(head.split()[-1])))
                reply = seen.replies.pop(0) if len(seen.replies) > 1 else seen.replies[0]
                if reply is None:
                    break
                for start in range(0, len(reply), 3):
                    writer.write(reply[start : start + 3])
                    await writer.drain()
                    await asyncio.sleep(0)
                if then_close:
                    break
        writer.close()
        seen.closed.set()

    server = seen.server = await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls)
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
    async with serving(reply, then_close=then_close) as seen:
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


def gzipped(body):
    return OK + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def redirect(location, status=307):
    return f"HTTP/1.1 {status} Moved\r\nLocation: {location}\r\nContent-Length: 0\r\n\r\n".encode()


def requests(seen):
    return [seen.requests.get_nowait() for _ in range(seen.requests.qsize())]


async def test_gzip_is_asked_for_and_read():
    async with serving(gzipped(gzip.compress(b"hello")), HELLO) as seen:
        client = Connections()
        assert [await client.post(seen.url, b"{}") for _ in range(2)] == [(200, b"hello")] * 2
    assert b"\r\nAccept-Encoding: gzip\r\n" in requests(seen)[0]


@pytest.mark.parametrize(
    "body",
    [b"hello", gzip.compress(b"hello")[:-4], gzip.compress(b"he") + gzip.compress(b"llo"), gzip.compress(bytes(1001))],
    ids=["plain", "cut", "two members", "too long"],
)
async def test_gzip_that_cannot_be_read_whole_is_no_reply(body, monkeypatch):
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 1000)
    async with serving(gzipped(body)) as seen:
        with pytest.raises(TransportError, match="gzip"):
            await Connections().post(seen.url, b"{}")


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_a_redirect_within_the_origin_is_followed_with_the_key(status):
    async with serving(redirect("../v2/b?c=d", status), HELLO) as seen:
        assert await Connections("key").post(seen.url, b"{}") == (200, b"hello")
    _, second = requests(seen)
    assert second.split()[:2] == [b"GET" if status == 303 else b"POST", b"/v2/b?c=d"]
    assert second.endswith(b"{}") == (status != 303)
    assert b"Bearer key" in second


async def test_a_key_follows_no_redirect_to_another_port_nor_back_from_there():
    async with serving(HELLO) as first, serving(redirect(first.url)) as other:
        first.replies.insert(0, redirect(other.url))
        client = Connections("secret")
        assert [await client.post(first.url, b"{}") for _ in range(2)] == [(200, b"hello")] * 2
    assert [b"secret" in request for request in requests(other)] == [False]
    assert [b"secret" in request for request in requests(first)] == [True, False, True]


async def test_a_key_follows_no_redirect_to_another_name_of_the_host():
    async with serving(HELLO) as seen:
        seen.replies.insert(0, redirect(seen.url.replace("127.0.0.1", "localhost")))
        assert await Connections().request("POST", seen.url, b"{}", key="secret") == (200, b"hello")
    assert [b"secret" in request for request in requests(seen)] == [True, False]


@pytest.mark.parametrize("location", ["/again", "ftp://127.0.0.1/", "http://[", "https:///", "http://127.0.0.1:port/"])
async def test_a_redirect_that_leads_nowhere_is_a_transport_error(location):
    async with serving(redirect(location)) as seen:
        with pytest.raises(TransportError, match="redirect"):
            await Connections().post(seen.url, b"{}")


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_silent_connection_is_probed_before_a_nat_forgets_it(run):
    async def probing():
        async with serving(HELLO) as seen, Connections() as client:
            await client.post(seen.url, b"{}")
            [[(_, connection)]] = client._idle.values()
            option = connection.transport.get_extra_info("socket").getsockopt
            idle = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE
            return bool(option(socket.SOL_SOCKET, socket.SO_KEEPALIVE)), option(socket.IPPROTO_TCP, idle)

    assert run(probing()) == (True, 30)


async def test_a_request_that_meets_a_closing_connection_goes_again_on_a_new_one():
    async with serving(HELLO, None, HELLO) as seen:
        client = Connections()
        assert [await client.post(seen.url, b"{}") for _ in range(3)] == [(200, b"hello")] * 3
    assert seen.connections == 2


@pytest.mark.parametrize(("reply", "sent"), [(None, 3), (b"SSH-2.0-OpenSSH\r\n", 2)])
async def test_a_request_goes_again_only_once_and_only_if_nothing_came_back(reply, sent):
    async with serving(HELLO, reply) as seen:
        client = Connections()
        await client.post(seen.url, b"{}")
        with pytest.raises(TransportError):
            await client.post(seen.url, b"{}")
    assert len(requests(seen)) == sent


async def test_a_request_that_the_server_died_of_is_not_taken_for_one_that_never_arrived():
    async with serving(HELLO, None) as seen:
        client = Connections()
        await client.post(seen.url, b"{}")
        seen.server.close()
        with pytest.raises(TransportError) as caught:
            await client.post(seen.url, b"{}")
    assert not isinstance(caught.value, ConnectError)
