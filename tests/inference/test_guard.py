import asyncio
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from contracts.limits import Limits
from inference import guard
from inference.guard import Guard, Rules
from testkit.malformed import assert_clear, bodies, examples, nested

pytestmark = pytest.mark.quick

GENERATION = ["/v1/chat/completions", "/v1/completions", "/v1/models", "/tokenize", "/metrics"]
OTHERS = ["/collective_rpc", "/v1/load_lora_adapter", "/a-route-of-a-later-release", "/health/x", "/v1/models/x", "/"]


async def accept(socket):
    await socket.accept()
    await socket.close()


async def echo(request):
    return Response(await request.body())


APP = Starlette(routes=[WebSocketRoute("/live", accept), Route("/{rest:path}", echo, methods=["GET", "POST"])])
RULES = Rules("secret", "127.0.0.1", request_mib=1 / 16, nesting=4)


def guarded(host=RULES.host):
    return Guard(APP, RULES._replace(host=host))


def open_routes(app, headers=None):
    with TestClient(app, headers=headers) as client:  # entering runs the lifespan through the guard
        statuses = {route: client.get(route).status_code for route in ["/health", *GENERATION, *OTHERS]}
    assert set(statuses.values()) <= {200, 401}
    return [route for route, status in statuses.items() if status == 200]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_on_loopback_only_generation_is_open(host):
    assert open_routes(guarded(host)) == ["/health", *GENERATION]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "node-3", "localhost.example", ""])
def test_on_other_hosts_only_health_is_open(host):
    assert open_routes(guarded(host)) == ["/health"]


def test_the_key_opens_everything():
    headers = {"Authorization": "bearer secret"}
    assert open_routes(guarded("0.0.0.0"), headers) == ["/health", *GENERATION, *OTHERS]


@pytest.mark.parametrize(
    "value", [b"Bearer secre", b"Bearer secrets", b"Bearer", b"secret", b"Basic secret", b"Bearer \xe9"]
)
def test_a_near_miss_opens_nothing(value):
    assert open_routes(guarded("0.0.0.0"), {b"Authorization": value}) == ["/health"]


def test_a_websocket_needs_the_key():
    client = TestClient(guarded("127.0.0.1"))
    with pytest.raises(WebSocketDisconnect), client.websocket_connect("/live"):
        pass
    with client.websocket_connect("/live", headers={"Authorization": "Bearer secret"}) as socket:
        assert socket.receive()["code"] == 1000


def test_the_rules_may_come_from_the_environment(monkeypatch):
    for name, value in RULES.as_variables().items():
        monkeypatch.setenv(name, value)
    assert TestClient(Guard(APP)).post("/tokenize", json=nested(5)).status_code == 400
    assert open_routes(Guard(APP)) == ["/health", *GENERATION]
    assert "/collective_rpc" in open_routes(Guard(APP), {"Authorization": "Bearer secret"})


def test_the_key_alone_closes_all_but_health_under_the_usual_limits(monkeypatch):
    monkeypatch.setenv("INFLIGHT_GUARD_KEY", "secret")
    assert open_routes(Guard(APP)) == ["/health"]
    assert Rules("secret")[2:] == (Limits().request_mib, Limits().nesting)


def test_without_a_key_it_refuses_to_start():
    for rules in (None, RULES._replace(key="")):
        with pytest.raises(ValueError, match="no key"):
            Guard(APP, rules)


def depth(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(depth, inner), default=0)


TEXTS = st.text('[]{}"\\a', max_size=6)
JSON = st.recursive(
    TEXTS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=2), max_leaves=8
)


@pytest.fixture(scope="module")
def client():
    with TestClient(guarded()) as client:
        yield client


@examples(100)
@given(value=JSON, wraps=st.integers(0, 4))
def test_nesting_is_that_of_the_json_whatever_its_strings_hold(client, value, wraps):
    body = "[" * wraps + json.dumps(value) + "]" * wraps
    response = client.post("/tokenize", content=body)
    assert response.text == body if wraps + depth(value) <= 4 else "limits.nesting = 4" in response.text


@examples(200)
@given(
    body=bodies({"messages": [{"role": "user", "content": "a"}]}),
    path=st.sampled_from(["/tokenize", "/collective_rpc", "/%ff%00"]),
    header=st.sampled_from([b"Authorization", b"Content-Length"]),
    value=st.sampled_from([b"", b"Bearer secret", b"\xff", b"-1", b"1", b"9" * 5000, b"\xb2"]),
)
def test_any_request_passes_unchanged_or_is_refused_clearly(client, body, path, header, value):
    response = client.post(path, content=body, headers={header: value})
    assert_clear(response, (200, 400, 401, 413))
    assert not response.is_success or response.content == body


def statuses_for(*messages, headers=()):
    """What the guard answers to a client that sends these and then falls silent."""
    queue, sent = asyncio.Queue(), []
    for message in messages:
        queue.put_nowait(message)

    async def send(message):
        sent.append(message.get("status"))

    scope = {"type": "http", "method": "POST", "path": "/tokenize", "headers": headers}
    asyncio.run(guarded()(scope, queue.get, send))
    return list(filter(None, sent))


def test_a_body_that_is_too_large_stalls_or_is_given_up_never_reaches_the_server(monkeypatch):
    def part(size, more=True):
        return {"type": "http.request", "body": b" " * size, "more_body": more}

    assert statuses_for(part(2**15), part(2**15, more=False)) == [200]
    assert statuses_for(part(2**15), part(2**15 + 1)) == [413]
    assert statuses_for(headers=[(b"content-length", b"65537")]) == [413]
    assert statuses_for(part(1), {"type": "http.disconnect"}) == []
    monkeypatch.setattr(guard, "BODY_TIMEOUT_S", 0.01)
    assert statuses_for(part(1)) == [408]


def test_it_needs_only_the_standard_library():
    assert subprocess.run([sys.executable, "-I", "-S", guard.__file__], check=False).returncode == 0
