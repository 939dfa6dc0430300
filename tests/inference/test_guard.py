import subprocess
import sys

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from inference import guard
from inference.guard import HOST_VARIABLE, KEY_VARIABLE, KeyGuard

GENERATION = ["/v1/chat/completions", "/v1/completions", "/v1/models", "/tokenize", "/metrics"]
OTHERS = ["/collective_rpc", "/v1/load_lora_adapter", "/a-route-of-a-later-release", "/health/x", "/v1/models/x", "/"]


async def accept(socket):
    await socket.accept()
    await socket.close()


APP = Starlette(routes=[WebSocketRoute("/live", accept), Route("/{rest:path}", lambda _: PlainTextResponse("in"))])


def open_routes(app, headers=None):
    with TestClient(app, headers=headers) as client:  # entering runs the lifespan through the guard
        statuses = {route: client.get(route).status_code for route in ["/health", *GENERATION, *OTHERS]}
    assert set(statuses.values()) <= {200, 401}
    return [route for route, status in statuses.items() if status == 200]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_on_loopback_only_generation_is_open(host):
    assert open_routes(KeyGuard(APP, "secret", host)) == ["/health", *GENERATION]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "node-3", "localhost.example", ""])
def test_on_other_hosts_only_health_is_open(host):
    assert open_routes(KeyGuard(APP, "secret", host)) == ["/health"]


def test_the_key_opens_everything():
    headers = {"Authorization": "bearer secret"}
    assert open_routes(KeyGuard(APP, "secret", "0.0.0.0"), headers) == ["/health", *GENERATION, *OTHERS]


@pytest.mark.parametrize(
    "value", [b"Bearer secre", b"Bearer secrets", b"Bearer", b"secret", b"Basic secret", b"Bearer \xe9"]
)
def test_a_near_miss_opens_nothing(value):
    assert open_routes(KeyGuard(APP, "secret", "0.0.0.0"), {b"Authorization": value}) == ["/health"]


def test_a_websocket_needs_the_key():
    client = TestClient(KeyGuard(APP, "secret", "127.0.0.1"))
    with pytest.raises(WebSocketDisconnect), client.websocket_connect("/live"):
        pass
    with client.websocket_connect("/live", headers={"Authorization": "Bearer secret"}) as socket:
        assert socket.receive()["code"] == 1000


def test_key_and_host_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    monkeypatch.setenv(HOST_VARIABLE, "127.0.0.1")
    assert open_routes(KeyGuard(APP)) == ["/health", *GENERATION]
    assert "/collective_rpc" in open_routes(KeyGuard(APP), {"Authorization": "Bearer secret"})


def test_without_a_key_it_refuses_to_start(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with pytest.raises(ValueError, match="no key"):
        KeyGuard(APP)


def test_it_needs_only_the_standard_library():
    assert subprocess.run([sys.executable, "-I", "-S", guard.__file__], check=False).returncode == 0
