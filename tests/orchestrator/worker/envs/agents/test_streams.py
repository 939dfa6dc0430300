"""Streams whose reply is slow to come, read by each protocol's own client."""

import asyncio

import anthropic
import httpx
import openai
import pytest

from inflight_rl.env import Env
from orchestrator.worker.envs.agents import streams
from orchestrator.worker.envs.interface import PromptTooLongError

pytestmark = [pytest.mark.anyio, pytest.mark.quick]
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(streams, "QUIET_S", 0)
    monkeypatch.setattr(streams, "KEEP_ALIVE_S", 0.01)


async def chat(endpoint):
    client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    async with client, client.chat.completions.stream(model="any", messages=HELLO) as stream:
        return (await stream.get_final_completion()).choices[0].message.content


async def responses(endpoint):
    client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    async with client, client.responses.stream(model="any", input="hello") as stream:
        events = [event async for event in stream]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.type for event in events].count("response.created") == 1
        return (await stream.get_final_response()).output_text


async def messages(endpoint):
    client = anthropic.AsyncAnthropic(base_url=endpoint.anthropic_base_url, api_key=endpoint.api_key)
    async with client, client.messages.stream(model="any", max_tokens=9, messages=HELLO) as stream:
        return await stream.get_final_text()


@pytest.mark.parametrize("ask", [chat, responses, messages])
async def test_a_slow_reply_and_a_late_error_both_arrive(table, ask):
    outcomes = ["late", PromptTooLongError("no room")]

    async def slowly(request):
        await asyncio.sleep(0.05)
        return outcomes.pop(0)

    async def rollout(example, policy):
        said = await ask(await policy.endpoint())
        with pytest.raises((openai.APIError, anthropic.APIError), match="maximum context length: no room"):
            await ask(await policy.endpoint())
        return {"said": said}

    rollout = await table(Env(["hello"], rollout=rollout, rewards=lambda said: said == "late"), slowly).rollout()
    assert (rollout.reward, rollout.calls) == (1, 1)


@pytest.mark.parametrize(
    ("path", "sign"),
    [("chat/completions", ": waiting"), ("responses", "event: response.in_progress"), ("messages", "event: ping")],
)
async def test_signs_of_life_come_before_the_reply_and_a_call_that_is_given_up_is_not_recorded(table, path, sign):
    given_up = asyncio.Event()

    async def never_the_first(request):
        if not given_up.is_set():
            try:
                await asyncio.Event().wait()
            finally:
                given_up.set()
        return "a"

    async def rollout(example, policy):
        endpoint, signs = await policy.endpoint(), 0
        request = {"json": {"messages": HELLO, "input": "hello", "stream": True}}
        client = httpx.AsyncClient(headers={"x-api-key": endpoint.api_key})
        async with client, client.stream("POST", f"{endpoint.base_url}/{path}", **request) as response:
            async for line in response.aiter_lines():
                if (signs := signs + (line == sign)) == 2:
                    break
        await asyncio.wait_for(given_up.wait(), 10)
        await policy.chat("again")

    assert (await table(Env(["hello"], rollout=rollout, rewards=lambda: 1), never_the_first).rollout()).calls == 1
