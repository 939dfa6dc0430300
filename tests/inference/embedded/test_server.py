"""What the embedded server promises beyond the conformance suite, asked of a real process."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import fields

from contracts.config import Config
from contracts.errors import ConfigError, ExitCode
from contracts.waiting import Wait
from inference.embedded.api.protocol import MAX_BODY_BYTES, MAX_CHOICES, ChatRequest, CompletionRequest
from inference.embedded.api.service import MAX_SEQUENCES
from inference.embedded.server import build_engine
from tests.inference.conformance.harness import Control, Reference
from tests.support.servers import running_server

ENDLESS = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}


def connect(server):
    return httpx.Client(base_url=server.root, headers={"Authorization": f"Bearer {server.key}"}, timeout=60)


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    options = {"model.max_seq_len": 2048, "inference.dtype": "float32"}
    with running_server(tiny_model, tmp_path_factory.mktemp("server"), settings=options) as running:
        yield running
    assert "Traceback" not in running.output.read_text()


@pytest.fixture
def http(server):
    with connect(server) as client:
        yield client
        Control(client).resume()


@pytest.mark.parametrize(
    "field",
    [
        {"repetition_penalty": 1.1},
        {"presence_penalty": 0.5},
        {"min_p": 0.1},
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required"},
        {"reasoning_effort": "low"},
        {"temprature": 0.5},
        {"cache_salt": "a/b"},
        {"chat_template_kwargs": {"tokenize": True}},
    ],
)
def test_a_field_that_would_not_act_is_refused_by_name(http, field):
    response = http.post("/v1/chat/completions", json=CHAT | field)
    assert response.status_code == 400
    assert next(iter(field)) in response.json()["error"]["message"]


def test_fields_that_ask_for_nothing_are_taken(http):
    nothing = {"repetition_penalty": 1.0, "presence_penalty": 0, "min_p": None, "user": "me", "top_k": -1, "tools": []}
    assert http.post("/v1/chat/completions", json=CHAT | nothing).json()["usage"]["completion_tokens"] >= 1


def test_min_tokens_holds_back_a_stop_token(http):
    body = {"prompt": ["a", [5, 6]], "n": 2, "min_tokens": 3, "logit_bias": {"9": 100}, "stop_token_ids": [9]}
    reply = http.post("/v1/completions", json=body).json()
    assert [(choice["index"], choice["stop_reason"]) for choice in reply["choices"]] == [(n, 9) for n in range(4)]
    assert reply["usage"] == {"prompt_tokens": 3, "completion_tokens": 16, "total_tokens": 19}


SCALARS = [None, True, False, -1, 0, 1, 3, 10**6, 2**70, 0.5, 1e-30, 1e300, "", "a", "auto", "\0", "\ud800"]
KEYS = ["1", "-1", "role", "content", "type", "function", "name", "self", "weights_path"]
OBJECTS = st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from([*SCALARS, [], {}])), max_size=3).map(dict)
ITEMS = st.sampled_from(SCALARS) | OBJECTS | st.lists(st.sampled_from(SCALARS), max_size=3)
VALUES = st.sampled_from(SCALARS) | ITEMS | st.lists(ITEMS, max_size=3)
BODIES = {
    "/v1/chat/completions": (CHAT, [field.name for field in fields(ChatRequest)]),
    "/v1/completions": ({"prompt": "a", "max_tokens": 2}, [field.name for field in fields(CompletionRequest)]),
    "/tokenize": ({"prompt": "a"}, ["prompt", "messages", "model"]),
    "/collective_rpc": ({"method": "reload_weights"}, ["method", "kwargs"]),
    "/update_weight_version": ({}, ["new_version"]),
    "/v1/load_lora_adapter": ({"lora_name": "a", "lora_path": "a"}, ["lora_name", "lora_path", "load_inplace"]),
    "/v1/unload_lora_adapter": ({}, ["lora_name"]),
}


@pytest.mark.parametrize("route", BODIES)
@settings(max_examples=120, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_value_in_any_field_gives_a_reply_or_a_clear_error(http, route, data):
    body, names = BODIES[route]
    changes = dict(data.draw(st.lists(st.tuples(st.sampled_from(names), VALUES), min_size=1, max_size=2)))
    if changes.get("max_tokens", 1) is None:
        changes["max_tokens"] = 2
    response = http.post(route, content=json.dumps(body | changes))
    assert response.status_code in (200, 400, 404)
    assert response.is_success or response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": ' + b"[" * 100_000, 400),
        (b'{"prompt": "' + b"a" * 1_000_000 + b'"}', 400),
        (b" " * (MAX_BODY_BYTES + 1), 413),
    ],
    ids=range(7),
)
def test_a_malformed_or_huge_body_is_refused(http, body, status):
    assert http.post("/v1/completions", content=body).json()["error"]["code"] == status


def test_a_bad_folder_leaves_the_old_weights_serving(http, tiny_model, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"torn")
    for path in (tmp_path, tmp_path / "missing", "a" * 4000, "a\0"):
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
        assert http.post("/collective_rpc", json=body).status_code == 400
    reply = http.post("/v1/completions", json={"prompt": [1, 2], "logprobs": 0, "return_token_ids": True})
    [choice] = reply.json()["choices"]
    expected = Reference(tiny_model).logprobs([1, 2], choice["token_ids"])
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


def test_a_full_server_says_so_and_takes_requests_again_when_clients_leave(http):
    Control(http).pause()
    body = {"prompt": "a", "max_tokens": 1, "n": MAX_CHOICES, "stream": True}
    request = http.build_request("POST", "/v1/completions", json=body)
    held = [http.send(request, stream=True) for _ in range(MAX_SEQUENCES // MAX_CHOICES)]
    assert http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    for response in held:
        assert response.is_success
        response.close()
    Control(http).resume()
    assert http.post("/v1/completions", json={"prompt": "a"}).is_success


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_pausing_may_end_running_requests_or_wait_for_them(http, mode, reason):
    if mode == "abort":
        Control(http).pause()  # so that the request can't end by itself first
    with http.stream("POST", "/v1/completions", json=ENDLESS | {"max_tokens": 300, "stream": True}) as stream:
        Control(http).post("/pause", mode=mode)
        *_, last, done = filter(None, stream.iter_lines())
    assert (json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"], done) == (reason, "data: [DONE]")
    assert http.post("/v1/completions", json={"prompt": "a"}).status_code == 503


def test_sigterm_answers_running_requests_and_ends_quietly(tiny_model, tmp_path):
    options = {"model.max_seq_len": 2048, "inference.dtype": "bfloat16"}
    with running_server(tiny_model, tmp_path, settings=options) as server, connect(server) as http:
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(http.post, "/v1/completions", json=ENDLESS | {"n": 128})
            Wait("the request to run", 60, "").block_until(Control(http).running)
            server.process.send_signal(signal.SIGTERM)
            assert reply.result().status_code == 503
        assert server.process.wait(timeout=60) == ExitCode.INTERRUPTED
    _, serving = server.output.read_text().splitlines()
    assert "in bfloat16" in serving


def test_the_cache_has_the_configured_size_and_must_hold_one_sequence(tiny_model):
    def cache_tokens(gib):
        inference = {"kv_cache_gib": gib, "dtype": "float32"}
        config = Config.model_validate(
            {"output_dir": "run", "model": {"name": str(tiny_model)}, "inference": inference}
        )
        return build_engine(config).runner.cache_tokens

    bytes_per_token = 2 * 2 * 32 * 4  # layers, key and value, one head of 32, float32
    assert cache_tokens(1 / 256) == 2**22 // bytes_per_token
    with pytest.raises(ConfigError, match=r"one sequence of model\.max_seq_len = 2048"):
        cache_tokens(1 / 2048)
