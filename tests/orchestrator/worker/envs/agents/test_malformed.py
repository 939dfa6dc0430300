"""The agents' endpoint and the frameworks' proxy, over real sockets, answer anything with a reply or a reason."""

import asyncio
import logging
import socket
from contextlib import contextmanager
from functools import partial

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from contracts import limits
from inflight_rl.env import Env
from orchestrator.worker.envs.agents import http
from orchestrator.worker.envs.agents.gateway import LOOPBACK, Gateway, respond
from testkit.malformed import assert_clear, bodies, examples, nested

pytestmark = pytest.mark.anyio
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "tool_calls": [CALL]}]
ITEMS = [
    {"role": "user", "content": "a"},
    {"type": "reasoning", "summary": [{"text": "a"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "a"},
]
VALID = {
    "chat/completions": {"messages": MESSAGES, "stream": True, "stream_options": {"include_usage": True}},
    "completions": {"prompt": ["a", [1, 2]], "stop": ["a"], "stream": True},
    "responses": {"input": ITEMS, "tools": [{"type": "function", "name": "f"}], "stream": True},
}
NAMES = ["n", "tools", "tool_choice", "stream_options", "text", "response_format", "previous_response_id", "user"]


@pytest.fixture
def as_agent(table, caplog):
    """Runs a function of an HTTP client, on a thread, as the agent of a rollout."""

    async def run(agent, through_proxy=False):
        async def rollout(example, policy):
            endpoint, proxy = await policy.endpoint(), Gateway(LOOPBACK)
            proxy.start()
            with proxy.ticket(partial(respond, policy)) as ticket:
                ticketed = proxy.base_url.replace("/v1", f"/ng-rollout/{ticket}/v1")
                url = ticketed if through_proxy else endpoint.base_url
                headers = {"Authorization": f"Bearer {endpoint.api_key}"}
                with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
                    await asyncio.to_thread(agent, client)
            return await policy.chat([{"role": "user", "content": "still there?"}]) and "done"

        await table(Env(["hello"], rollout=rollout, rewards=lambda: 1), lambda _: "a", max_turns=10**6).rollout()
        assert not [record for record in caplog.records if record.levelno >= logging.ERROR]

    return run


@pytest.mark.parametrize(("route", "proxied"), [*((route, False) for route in VALID), ("chat/completions", True)])
async def test_any_body_gets_a_reply_or_a_clear_refusal(as_agent, route, proxied):
    @examples(200)
    @given(body=bodies(VALID[route], NAMES))
    def agent(client, body):
        response = client.post(route, content=body)
        assert_clear(response, (200, 400))
        # That code is for what went wrong behind the endpoint, where this test has nothing go wrong.
        assert response.is_success or response.json()["error"]["code"] == "invalid_request", response.text
        seen.add(response.status_code)

    seen = set()
    await as_agent(agent, proxied)
    assert seen == {200, 400}


async def test_any_method_path_and_key_get_a_reply_or_a_clear_refusal(as_agent):
    @examples(60)
    @given(
        method=st.sampled_from(["GET", "POST", "PUT", "DELETE"]),
        path=st.sampled_from([*VALID, "models", "models/%ff", "%00", "%ed%a0%80", "", "a" * 5000]),
        key=st.sampled_from([None, None, b"Bearer \xff", b"Bearer", b"a b c"]),
    )
    def agent(client, method, path, key):
        assert_clear(client.request(method, path, headers={"Authorization": key} if key else {}), (200, 400, 401, 404))

    await as_agent(agent)


@contextmanager
def begun_request(client, length):
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=60) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n{" % length)
        yield connection


async def test_the_limits_hold_at_their_edges_and_name_their_keys(as_agent, monkeypatch):
    monkeypatch.setattr(limits, "in_force", limits.Limits(request_mib=1 / 1024, nesting=20))
    monkeypatch.setattr(http, "BODY_TIMEOUT_S", 1)

    def agent(client):
        fitting = b'{"prompt": "a"}'.ljust(1024)
        assert client.post("completions", content=fitting).is_success
        for body in (fitting + b" ", iter([fitting, b" "])):  # with a length, and in chunks
            response = client.post("completions", content=body)
            assert (response.status_code, "limits.request_mib" in response.text) == (413, True)
        assert client.post("completions", json={"prompt": "a", "metadata": nested(19)}).is_success
        assert "limits.nesting = 20" in client.post("completions", json={"prompt": "a", "metadata": nested(20)}).text
        for length, status in ((10**12, b"413"), (100, b"408")):
            with begun_request(client, length) as connection:
                assert connection.recv(100).split()[1] == status

    await as_agent(agent)
