"""Anthropic's own client against a rollout's endpoint."""

import base64
import io
import sys

import anthropic
import pytest
from PIL import Image

from inflight_rl.env import Env
from testkit.workers import caught_warnings, cut_off, tool_call

pytestmark = [pytest.mark.anyio, pytest.mark.quick]
HELLO = [{"role": "user", "content": "hello"}]
ANY = {"model": "any", "max_tokens": 99}
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}}
TOOLS = [{"name": "look_up", "description": "Finds a word.", "input_schema": SCHEMA}]


def agent_env(agent):
    async def rollout(example, policy):
        endpoint = await policy.endpoint()
        async with anthropic.AsyncAnthropic(base_url=endpoint.anthropic_base_url, api_key=endpoint.api_key) as client:
            await agent(client)

    return Env(["hello"], rollout=rollout, rewards=lambda: 1)


async def create(client, streamed, **request):
    if not streamed:
        return await client.messages.create(**ANY, **request)
    async with client.messages.stream(**ANY, **request) as stream:
        return await stream.get_final_message()


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_tool_loop_with_thinking_is_one_conversation(table, streamed):
    async def agent(client):
        first = await create(client, streamed, system="Be brief.", messages=HELLO, tools=TOOLS)
        anthropic.types.Message.model_validate(first.model_dump())
        thought, said, use = first.content
        assert (thought.thinking, said.text, use.input, first.stop_reason) == ("hm", "Wait.", {"word": "é"}, "tool_use")
        result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "a vowel"}]}
        turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        last = await create(client, streamed, system="Be brief.", messages=[*HELLO, *turns], tools=TOOLS)
        assert (last.content[0].text, last.stop_reason) == ("A vowel.", "end_turn")
        assert (last.usage.input_tokens, last.usage.output_tokens) == (2, 8)

    call = tool_call("look_up", '{"word": "é"}') | {"content": "Wait.", "reasoning": "hm"}
    played = table(agent_env(agent), [call, "A vowel."])
    assert (await played.rollout()).calls == 2
    sent = played.servers.requests[1]
    assert sent["tools"][0]["function"] == {"name": "look_up", "description": "Finds a word.", "parameters": SCHEMA}
    assert sent["messages"] == [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", **call},
        {"role": "tool", "tool_call_id": "call-look_up", "content": "a vowel"},
    ]
    assert [each.replies for each in played.body.conversations[0]] == [[2, 4]]


async def test_a_billing_header_and_hints_for_caches_never_reach_the_prompt(table):
    async def agent(client):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={client.api_key};"}
        system = [header, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        options = {"metadata": {"user_id": client.api_key}, "tool_choice": {"type": "auto"}}
        await create(client, False, system=system, messages=HELLO, **options)

    played = table(agent_env(agent))
    with caught_warnings() as warnings:
        await played.rollouts(size=2)
    first, second = played.servers.requests
    assert first == second
    assert first["messages"] == [{"role": "system", "content": "Be brief."}, *HELLO]
    assert ["max_tokens" in each for each in warnings] == [True]


async def test_a_template_gets_one_system_message_and_a_later_one_keeps_its_place(table):
    async def agent(client):
        turns = [{"role": "system", "content": "b"}, *HELLO, {"role": "system", "content": "c"}]
        await create(client, False, system="a", messages=turns)

    await (played := table(agent_env(agent))).rollout()
    sent = [tuple(each.values()) for each in played.servers.requests[0]["messages"]]
    assert sent == [("system", "a\n\nb"), ("user", "hello"), ("user", "c")]


async def test_an_image_in_a_tools_result_is_stored(table):
    Image.new("RGB", (4, 4), "red").save(saved := io.BytesIO(), "PNG")
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(saved.getvalue()).decode()}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": source}]}

    async def agent(client):
        await create(client, False, messages=[{"role": "user", "content": [result, {"type": "text", "text": "Hue?"}]}])

    played = table(agent_env(agent))
    await played.rollout()
    assert [each["role"] for each in played.servers.requests[0]["messages"]] == ["tool", "user"]
    assert list(played.body.images) == played.body.calls[0].images != []


async def test_counting_tokens_is_no_turn_and_limits_are_told_in_its_words(table):
    async def agent(client):
        assert (await client.messages.count_tokens(model="any", system="abc", messages=HELLO)).input_tokens == 8
        assert (await create(client, False, messages=HELLO)).stop_reason == "max_tokens"
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refused:
            await create(client, True, messages=HELLO)
        assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "invalid_request_error")
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            await create(client.with_options(api_key="sk-rollout-gone"), False, messages=HELLO)

    rollout = await table(agent_env(agent), [cut_off("1 2")], max_turns=1).rollout()
    assert (rollout.calls, rollout.truncated) == (1, True)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"messages": []}, "length >= 1"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "document"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "url"}}]}]}, "is fetched"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use", "input": "a"}]}]}, "input"),
        ({"messages": HELLO, "tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "input_schema"),
    ],
)
async def test_what_cannot_be_served_is_refused_and_the_rollout_goes_on(table, request_, cause):
    async def agent(client):
        with pytest.raises(anthropic.BadRequestError, match=cause):
            await create(client, False, **request_)
        await create(client, False, messages=HELLO)

    assert (await table(agent_env(agent)).rollout()).calls == 1


async def test_a_command_finds_the_endpoint_in_its_variables(table, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "the-users-own")
    program = (
        f"import anthropic; print(anthropic.Anthropic().messages.create(**{ANY}, messages={HELLO}).content[0].text)"
    )

    async def rollout(example, policy):
        return (await policy.run([sys.executable, "-c", program])).stdout

    assert (await table(Env(["hello"], rollout=rollout, rewards=lambda reply: reply == "a\n")).rollout()).reward == 1
