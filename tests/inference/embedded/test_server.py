"""What the embedded server promises beyond the conformance suite, asked of a real process."""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import fields
from starlette.testclient import TestClient

from contracts.config import Config
from inference.backend import EmbeddedBackend
from inference.embedded.api.app import build_app
from inference.embedded.api.prompts import Prompter
from inference.embedded.api.protocol import MAX_CHOICES, ChatRequest, CompletionRequest
from inference.embedded.api.service import MAX_SEQUENCES, Service
from inference.embedded.server import build_engine
from inflight_common.errors import ConfigError, ExitCode
from inflight_common.runtime.process import python_command
from inflight_common.runtime.vitals import vitals
from inflight_common.runtime.waiting import Wait
from testkit import servers
from testkit.malformed import assert_clear, bodies, examples
from testkit.servers import running_server
from tests.inference.conformance.harness import Control, Reference

ENDLESS = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}


def connect(server):
    return httpx.Client(base_url=server.root, headers={"Authorization": f"Bearer {server.key}"}, timeout=60)


def service_for(model, seed=0, **inference):
    """In this process. Nothing turns its engine."""
    model = {"name": str(model), "max_seq_len": 64}
    config = Config.model_validate({"output_dir": "run", "seed": seed, "model": model, "inference": inference})
    return Service(build_engine(config), Prompter(config.model), config)


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    options = {"model.max_seq_len": 2048, "inference.dtype": "float32", "limits.request_mib": 2}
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


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TALK = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "tool_calls": [CALL]},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
}
SHORT = {"logit_bias": {"9": 100}, "stop_token_ids": [9], "max_tokens": 2}  # either ends a reply, if the other goes
BODIES = {
    "/v1/chat/completions": (TALK | SHORT, [field.name for field in fields(ChatRequest)]),
    "/v1/completions": ({"prompt": ["a", [1, 2]]} | SHORT, [field.name for field in fields(CompletionRequest)]),
    "/tokenize": (TALK, ["prompt", "model"]),
    "/collective_rpc": ({"method": "reload_weights", "kwargs": {"weights_path": "missing"}}, []),
    "/update_weight_version": ({"new_version": "a"}, []),
    "/v1/load_lora_adapter": ({"lora_name": "a", "lora_path": "missing"}, ["load_inplace"]),
    "/v1/unload_lora_adapter": ({"lora_name": "a"}, []),
}


@pytest.mark.parametrize("route", BODIES)
def test_any_body_gets_a_reply_or_a_clear_refusal(http, route):
    @examples(400 if "completions" in route else 60)
    @given(body=bodies(*BODIES[route]))
    def ask(body):
        assert_clear(http.post(route, content=body), (200, 400, 404))

    ask()
    assert http.post("/v1/chat/completions", json=TALK | SHORT).is_success


@examples(100)
@given(data=st.data())
def test_any_method_path_and_query_get_a_reply_or_a_clear_refusal(http, data):
    others = ["/health", "/v1/models", "/metrics", "/pause", "/resume", "/is_paused", "/weight_info"]
    path = data.draw(st.sampled_from([*BODIES, *others, "/%ff", "/%00", "/%ed%a0%80", "/" + "a" * 5000]))
    query = data.draw(
        st.sampled_from(["", "?mode=keep", "?mode=%ff", "?mode=&clear_cache=2", "?%", "?mode=keep&mode=a"])
    )
    method = data.draw(st.sampled_from(["GET", "POST", "PUT", "DELETE"]))
    assert_clear(http.request(method, path + query), (200, 400, 404, 405))


@examples(40)
@given(data=st.data())
def test_bytes_that_are_no_request_are_refused_or_dropped_and_the_server_goes_on(server, http, data):
    whole = b'POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 14\r\n\r\n{"prompt":"a"}'
    cut = data.draw(st.integers(0, len(whole)))
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(
            whole[:cut] + data.draw(st.binary(max_size=8)) + data.draw(st.sampled_from([b"", whole[cut:]]))
        )
        with suppress(OSError):  # it may have hung up already
            connection.shutdown(socket.SHUT_WR)
        assert not connection.recv(100).startswith(b"HTTP/1.1 5")
    assert http.get("/health").is_success


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        (b'{"prompt": "\xff"}', 400, "JSON object"),
        (b'{"prompt": ' + b"[" * 100_000, 400, "limits.nesting = 64"),
        (b'{"prompt": "' + b"a" * 1_000_000 + b'"}', 400, "model.max_seq_len"),
        (b" " * (2**21 + 1), 413, "limits.request_mib = 2"),
    ],
    ids=range(4),
)
def test_a_body_beyond_a_limit_is_refused_with_the_limits_key(http, body, status, said):
    response = http.post("/v1/completions", content=body)
    assert (response.status_code, said in response.json()["error"]["message"]) == (status, True)


def test_tool_arguments_that_nest_too_deeply_within_their_text_count_as_none(http):
    call = CALL | {"function": {"name": "f", "arguments": '{"a":' + "[" * 100_000}}
    messages = [{"role": "assistant", "tool_calls": [call]}]
    assert http.post("/v1/chat/completions", json=CHAT | {"messages": messages}).is_success


@pytest.mark.quick
def test_health_fails_while_the_engine_is_stuck_but_not_while_it_obeys_a_long_command(tiny_model):
    service = service_for(tiny_model, health_timeout_s=0.05)
    engine = service.engine

    def statuses():
        client.get("/health")
        time.sleep(0.1)
        return [client.get(route).status_code for route in ("/health", "/weight_info")]

    with TestClient(build_app(service)) as client:
        assert statuses() == [503, 503]  # nothing turns the engine
        command = client.portal.start_task_soon(service.command, statuses)
        while not command.done():
            engine.turn()
        assert command.result() == [200, 200]


@pytest.mark.parametrize(("reload_timeout_s", "beating"), [(600, True), (0.01, False)])
def test_a_reload_keeps_the_heartbeat_going_until_its_own_deadline(tiny_model, reload_timeout_s, beating):
    service = service_for(tiny_model, reload_timeout_s=reload_timeout_s)

    def beats_during_a_reload():
        before = vitals.beats
        time.sleep(1)
        return vitals.beats > before

    with TestClient(build_app(service)) as client:
        command = client.portal.start_task_soon(service.command, beats_during_a_reload)
        while not command.done():
            service.engine.turn()
    assert command.result() == beating


@pytest.mark.quick
def test_requests_without_a_seed_draw_from_the_runs_seed_and_the_servers_address(tiny_model):
    def reply(**settings):
        service = service_for(tiny_model, **settings)
        with TestClient(build_app(service)) as client, ThreadPoolExecutor() as pool:
            asked = pool.submit(client.post, "/v1/completions", json={"prompt": "a", "return_token_ids": True})
            while not asked.done():
                service.engine.turn()
        return tuple(asked.result().json()["choices"][0]["token_ids"])

    first, again, *others = (reply(**settings) for settings in ({}, {}, {"seed": 1}, {"port": 8001}))
    assert first == again
    assert len({first, *others}) == 3


def test_no_kernel_comes_from_the_hub(tiny_model, monkeypatch):
    def kernelize(*_, **__):
        raise ConnectionError("the Hub is out of reach")

    monkeypatch.setattr("transformers.modeling_utils.kernelize", kernelize)
    monkeypatch.setattr("inference.embedded.server.run_server", lambda *_: service_for(tiny_model))
    monkeypatch.setattr(os, "environ", {**os.environ, "USE_HUB_KERNELS": "1"})
    with pytest.raises(ConfigError, match="out of reach"):
        service_for(tiny_model)
    EmbeddedBackend(None).serve("key", None)


def test_weights_are_compared_with_a_baseline_and_reset(http, tiny_model):
    control = Control(http)
    compare = {"action": "compare", "baseline": control.checksums()}
    assert http.post("/weight_checker", json={"action": "compare"}).status_code == 400
    control.post("/weight_checker", {"action": "reset"})
    zeroed = control.post("/weight_checker", compare).json()
    control.reload(tiny_model)
    assert zeroed == {"match": False, "mismatches": sorted(compare["baseline"])}
    assert control.post("/weight_checker", compare).json() == {"match": True, "mismatches": []}


def test_more_calls_than_files_may_be_open_are_turned_away_and_the_server_goes_on(tiny_model, tmp_path, monkeypatch):
    limited = ["sh", "-c", 'ulimit -S -n 64; ulimit -H -n 256; exec "$@"', "sh"]
    monkeypatch.setattr(servers, "python_command", lambda *words: [*limited, *python_command(*words)])
    body = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
    request = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)

    def status(call):
        with call, suppress(ConnectionError):
            return call.recv(12)[9:]

    with running_server(tiny_model, tmp_path, settings={"inference.cpu_threads": "None"}) as server:
        with connect(server) as http:
            Control(http).pause()
            calls = [socket.create_connection(("127.0.0.1", server.port), 60) for _ in range(400)]
            time.sleep(1)  # for the engine's loop to turn with no file to be had
            server.process.send_signal(signal.SIGSTOP)  # so that all the calls arrive in one turn of its loop
            for call in calls:
                with suppress(ConnectionError):
                    call.sendall(request)
            server.process.send_signal(signal.SIGCONT)
            Wait("calls to be held", 60, "").block_until(lambda: Control(http).metric("num_requests_waiting") > 64)
            Control(http).update(tiny_model, "1")
        assert {b"200", b"503"} <= set(map(status, calls))
        assert httpx.post(f"{server.url}/completions", content=body).is_success
    assert "Traceback" not in server.output.read_text()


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


@pytest.mark.quick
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
