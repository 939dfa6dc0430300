"""What is recorded of calls to a real server."""

import asyncio
import re

import httpx
import pytest

from contracts.records import unpack_floats, unpack_ids
from inflight_common.errors import RunError
from orchestrator.worker.calls import policy as policies
from orchestrator.worker.envs.interface import PromptTooLongError
from testkit.messages import names
from testkit.reference import Reference
from testkit.workers import collect_step, policy_on

ECHO = "testkit.envs.echo"
TEMPLATE_TOKENS = 8  # around a user's message


def test_tool_calls_of_every_kind_of_environment_are_recorded_exactly(tool_server, tmp_path):
    temperatures = {"verifiers": 0.5, "plain": 0.6, "agent": 0.4, "trl": 0.3}
    shared = {"id": "tests.orchestrator.worker.tool_users", "max_turns": 3}
    envs = [{**shared, "name": k, "args": {"kind": k}, "sampling": {"temperature": t}} for k, t in temperatures.items()]
    step = collect_step(tmp_path, tool_server, envs, batch_size=32, rollouts_per_example=8, sampling={"max_tokens": 40})
    assert not step.failures
    reference = Reference(tool_server.model)
    for kind, temperature in temperatures.items():
        [encoded] = step.of(kind)
        body = encoded.decode_body()
        assert any(rollout.components["looked"] and rollout.calls > 1 for rollout in encoded.group.rollouts)
        assert any(message.get("tool_calls") for index in range(8) for message in body.messages(index))
        assert {call.loss_mask for call in body.calls} == {None}
        for call, prompt in zip(body.calls, body.prompts(), strict=True):
            expected = reference.logprobs(unpack_ids(prompt), unpack_ids(call.completion_ids), temperature)
            assert (call.temperature, unpack_floats(call.logprobs)) == (temperature, pytest.approx(expected, abs=1e-3))


def test_a_prompt_that_is_too_long_is_skipped_and_reported_and_if_all_are_the_run_stops(tool_server, tmp_path):
    env = {"id": ECHO, "args": {"train": 4, "faults": {"2": "too_long"}}}
    step = collect_step(tmp_path, tool_server, [env])
    assert {encoded.group.example_id for encoded in step.groups} == {0, 1, 3}
    assert (step.metrics["skipped"], step.metrics["failures"]) == (1, 0)
    [warning] = step.warnings
    assert names(warning, "example 2", f"{1000 + TEMPLATE_TOKENS} tokens")
    assert "model.max_seq_len = 256" in warning
    with pytest.raises(RunError, match="none of the 4 examples"):
        collect_step(tmp_path, tool_server, [{"id": ECHO, "args": {"train": 4, "faults": {"all": "too_long"}}}])


@pytest.mark.anyio
@pytest.mark.parametrize("evaluation", [False, True])
async def test_max_seq_len_holds_on_a_server_with_a_larger_context(tool_server, tmp_path, evaluation):
    policy, tools = policy_on(tool_server, tmp_path, 24, evaluation), [{"function": {"name": "look"}}]
    replies = [await policy.chat([{"role": "user", "content": "a"}], tools=tools) for _ in range(10)]
    assert max(reply.prompt_tokens + reply.completion_tokens for reply in replies) == 24
    assert (await policy.complete([5] * 23)).completion_tokens == 1
    with pytest.raises(PromptTooLongError, match=r"has 24 tokens.* model.max_seq_len = 24"):
        await policy.chat([{"role": "user", "content": "x" * (24 - TEMPLATE_TOKENS)}])


@pytest.mark.anyio
async def test_a_call_stops_on_the_server_when_its_agent_hangs_up(tool_server, tmp_path):
    async def requests_on_the_server(expected):
        async with asyncio.timeout(30):
            while True:
                metrics = (await client.get("/metrics")).text
                if sum(map(float, re.findall(r"num_requests_\w+{.*} (.*)", metrics))) == expected:
                    return
                await asyncio.sleep(0.01)

    policies._gateway.cache_clear()
    policy = policy_on(tool_server, tmp_path)
    endpoint = await policy.endpoint()
    headers = {"Authorization": f"Bearer {tool_server.key}"}
    async with httpx.AsyncClient(base_url=tool_server.root, headers=headers, trust_env=False, timeout=60) as client:
        await client.post("/pause?mode=keep")  # so that the calls can't end by themselves
        try:
            request = {"json": {"prompt": "a", "n": 2}, "headers": {"Authorization": f"Bearer {endpoint.api_key}"}}
            asking = asyncio.create_task(client.post(f"{endpoint.base_url}/completions", **request))
            await requests_on_the_server(2)
            asking.cancel()
            await requests_on_the_server(0)
        finally:
            await client.post("/resume")
    assert (policy.calls, policy.error) == ([], None)


@pytest.mark.anyio
async def test_tokens_are_counted_as_the_call_then_has_them(tool_server, tmp_path):
    policy, tools = policy_on(tool_server, tmp_path), [{"function": {"name": "look"}}]
    counted = await policy.count_tokens(messages := [{"role": "user", "content": "hello"}], tools=tools)
    assert not policy.calls
    assert counted == (await policy.chat(messages, tools=tools)).prompt_tokens
