"""Bad requests, abandoned ones, and the key."""

import json
from contextlib import closing
from http.client import HTTPConnection

import httpx
import openai
import pytest

from inflight_common.runtime.waiting import Wait
from tests.inference.conformance.harness import CONTEXT

OVERLONG = "maximum context length|maximum model length"
JSON = {"Content-Type": "application/json"}
GUARDED = [
    "/pause",
    "/resume",
    "/collective_rpc",
    "/update_weight_version",
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/abort_requests",
    "/invocations",
    "/sleep",
]


def test_an_unknown_model_is_not_found(chat):
    with pytest.raises(openai.NotFoundError, match="no-such-model"):
        chat("count", model="no-such-model")


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"max_tokens": 0}, {"n": 0}, {"top_p": 2}, {"temperature": "hot"}], ids=str
)
def test_a_bad_value_is_a_bad_request_that_names_it(chat, options):
    with pytest.raises(openai.BadRequestError) as caught:
        chat("count", **options)
    assert next(iter(options)) in caught.value.body["message"]


@pytest.mark.parametrize("prompt", [[], [10**6]], ids=["empty", "beyond the vocabulary"])
def test_a_bad_prompt_is_refused_and_the_server_goes_on(complete, prompt):
    with pytest.raises(openai.BadRequestError):
        complete(prompt)
    assert complete([1]).choices[0].token_ids


def test_broken_json_is_a_bad_request(server):
    response = httpx.post(f"{server.url}/completions", content=b"{", headers=JSON)
    assert response.status_code == 400
    assert response.json()["error"]["message"]


def test_a_request_beyond_the_limits_is_refused_with_their_key(server):
    for body, status, key in ((b"[" * 100_000, 400, "nesting"), (b" " * (64 * 2**20 + 1), 413, "request_mib")):
        response = httpx.post(f"{server.url}/completions", content=body, headers=JSON, timeout=240)
        assert (response.status_code, f"limits.{key}" in response.json()["error"]["message"]) == (status, True)


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_chat_is_refused(chat, stream):
    with pytest.raises(openai.BadRequestError, match=OVERLONG):
        chat("x" * CONTEXT, stream=stream)


def test_a_prompt_that_leaves_no_room_is_refused(complete):
    with pytest.raises(openai.BadRequestError, match=OVERLONG):
        complete([5] * (CONTEXT + 1))
    # For a prompt that just fills the context, vLLM blames the limit that it has shrunk to nothing.
    with pytest.raises(openai.BadRequestError, match=f"{OVERLONG}|max_tokens .*got 0"):
        complete([5] * CONTEXT)


def test_a_chat_without_a_limit_may_fill_the_context(chat):
    reply = chat("x" * (CONTEXT - 20), {"ignore_eos": True}, max_tokens=None)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT, "length")


def test_a_limit_beyond_the_room_left_shrinks(complete):
    choice = complete([5] * (CONTEXT - 3), {"ignore_eos": True}, max_tokens=10).choices[0]
    assert (len(choice.token_ids), choice.finish_reason) == (3, "length")


def test_a_limit_beyond_the_whole_context_is_refused(chat):
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        chat("count", max_tokens=CONTEXT + 1)


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_stops_when_its_client_leaves(server, complete, control, stream):
    choices, tokens = 32, CONTEXT - 1
    body = {"model": server.model, "prompt": [5], "n": choices, "max_tokens": tokens, "stream": stream}
    before = control.metric("generation_tokens_total")
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | {"ignore_eos": True}), JSON)
        Wait("the request to start", 120, "").block_until(control.running)
    # vLLM refreshes its metrics only as it works.
    Wait("the request to stop", 120, "").block_until(lambda: complete([5], max_tokens=1) and not control.running())
    assert control.metric("generation_tokens_total") - before < choices * tokens


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}], ids=["no key", "wrong key"])
def test_whatever_changes_the_server_needs_the_key(server, headers):
    with httpx.Client(base_url=server.root, headers=headers) as http:
        assert {route: http.post(route, json={}).status_code for route in GUARDED} == dict.fromkeys(GUARDED, 401)


def test_on_loopback_generating_needs_no_key(server):
    with httpx.Client(base_url=server.root) as http:
        assert [http.get(route).status_code for route in ("/health", "/v1/models", "/metrics")] == [200] * 3
        assert http.post("/v1/completions", json={"model": server.model, "prompt": "a"}).status_code == 200


def test_the_key_is_in_no_command_line_and_no_log(server):
    logs = list((server.output.parent / "run" / "logs").iterdir())
    assert logs
    assert not any(server.key in path.read_text() for path in [server.output, *logs])
    assert not any(server.key in " ".join(process.cmdline()) for process in server.processes())
