"""Stock clients against a rollout's endpoint."""

import asyncio
import threading

import agents
import httpx
import openai
import pytest

from contracts.records import unpack_ids
from inflight_rl.env import Env
from orchestrator.worker.envs.agents import routes
from orchestrator.worker.envs.agents.protocol import AgentProtocol, CallRequest
from testkit.workers import caught_warnings, cut_off, tool_call

pytestmark = [pytest.mark.anyio, pytest.mark.quick]
HELLO = [{"role": "user", "content": "hello"}]


def agent_env(agent, rewards=lambda: 1):
    async def rollout(example, policy):
        endpoint = await policy.endpoint()
        async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
            return await agent(client)

    return Env(["hello"], rollout=rollout, rewards=rewards)


@pytest.mark.filterwarnings("ignore:deprecated")  # the completions route
async def test_parallel_streamed_and_repeated_calls_are_recorded_with_their_own_rollout(table):
    async def agent(client):
        async def streamed():
            options = {"model": "any", "messages": own, "stream_options": {"include_usage": True}}
            async with client.chat.completions.stream(**options) as stream:
                return await stream.get_final_completion()

        own = [{"role": "user", "content": client.api_key}]
        assert [model.id async for model in client.models.list()] == ["scripted"]
        text = await client.completions.create(model="any", prompt=client.api_key, stream=True)
        assert [chunk.choices[0].text async for chunk in text] == [client.api_key]
        replies = await asyncio.gather(streamed(), client.chat.completions.create(model="any", messages=own, n=3))
        assert [choice.message.content for reply in replies for choice in reply.choices] == [client.api_key] * 4
        assert [reply.usage.completion_tokens for reply in replies] == [len(client.api_key) * n for n in (1, 3)]

    played = table(agent_env(agent), lambda request: request.get("prompt") or request["messages"][0]["content"])
    assert [rollout.calls for rollout in await played.rollouts(size=3)] == [5] * 3
    said = {(call.rollout, bytes(unpack_ids(call.completion_ids))) for call in played.body.calls}
    assert len(said) == len({key for _, key in said}) == 3


async def test_only_the_config_decides_sampling(table):
    async def agent(client):
        wishes = {"temperature": 0, "top_p": 0.5, "max_tokens": 999, "response_format": {"type": "json_object"}}
        messages = [{"role": "developer", "content": [{"type": "text", "text": "be brief"}]}]
        await client.chat.completions.create(model="gpt-5", messages=messages, stop="\n", **wishes)

    played = table(agent_env(agent), sampling={"temperature": 0.6})
    with caught_warnings() as warnings:
        await played.rollouts(size=2)
    sent = played.servers.requests[0]
    assert (sent["temperature"], sent["top_p"], sent["max_completion_tokens"], sent["stop"]) == (0.6, 1, 3, ["\n"])
    assert "response_format" not in sent
    assert sent["messages"] == [{"role": "system", "content": "be brief"}]
    assert len(warnings) == 4


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_an_agent_of_the_openai_agents_sdk_uses_its_tools(table, model, streamed):
    @agents.function_tool
    def double(number: int) -> int:
        return 2 * number

    async def agent(client):
        solver = agents.Agent("solver", instructions="Use tools.", tools=[double], model=model("any", client))
        options = {"input": "Double 4.", "run_config": agents.RunConfig(tracing_disabled=True)}
        if not streamed:
            return (await agents.Runner.run(solver, **options)).final_output
        run = agents.Runner.run_streamed(solver, **options)
        assert [event async for event in run.stream_events()]
        return run.final_output

    played = table(
        agent_env(agent, lambda result: result == "It is 8."), [tool_call("double", {"number": 4}), "It is 8."]
    )
    rollout = await played.rollout()
    assert (rollout.reward, rollout.calls) == (1.0, 2)
    assert played.servers.requests[0]["tools"][0]["function"]["name"] == "double"
    messages = played.body.messages(0)
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "tool", "assistant"]
    assert (messages[2]["tool_calls"][0]["id"], messages[3]["content"]) == (messages[3]["tool_call_id"], "8")


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_agent_whose_response_reaches_max_tokens_is_scored_as_truncated(table, streamed):
    async def agent(client):
        solver = agents.Agent("solver", model=agents.OpenAIResponsesModel("any", client))
        options = {"input": "Count.", "run_config": agents.RunConfig(tracing_disabled=True)}
        if not streamed:
            return await agents.Runner.run(solver, **options)
        return [event async for event in agents.Runner.run_streamed(solver, **options).stream_events()]

    rollout = await table(agent_env(agent, lambda reply: len(reply)), [cut_off("1 2 3")]).rollout()
    assert (rollout.reward, rollout.truncated) == (5, True)


async def test_an_agents_error_is_a_failure_unless_its_last_reply_was_cut_off(table):
    async def agent(client):
        await client.responses.create(model="any", input="Count.")
        raise KeyError("lost")

    assert "KeyError" in (await table(agent_env(agent), ["1"]).failure()).summary
    with caught_warnings() as warnings:
        assert (await table(agent_env(agent), [cut_off("1")]).rollout()).truncated
    assert "KeyError" in warnings[0]


async def test_an_agent_gets_only_what_continues_its_begun_reply(table):
    async def agent(client):
        begun = [*HELLO, {"role": "assistant", "content": "It is"}]
        return (await client.chat.completions.create(model="any", messages=begun)).choices[0].message.content

    played = table(agent_env(agent, lambda result: result == " 8."), lambda request: " 8.")
    assert (await played.rollout()).reward == 1
    assert played.body.messages(0) == [*HELLO, {"role": "assistant", "content": "It is 8."}]


async def test_a_response_continues_an_earlier_one(table):
    async def agent(client):
        async with client.responses.stream(model="any", input="one") as stream:
            first = await stream.get_final_response()
        openai.types.responses.Response.model_validate(first.model_dump())
        return (await client.responses.create(model="any", input="two", previous_response_id=first.id)).output_text

    played = table(agent_env(agent, lambda result: result == "b"), [{"content": "a", "reasoning": "hm"}, "b"])
    assert (await played.rollout()).reward == 1
    assert played.servers.requests[1]["messages"] == [
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "a", "reasoning": "hm"},
        {"role": "user", "content": "two"},
    ]


@pytest.mark.parametrize("streamed", [False, True])
async def test_custom_tools_and_namespaces_are_functions_to_the_model(table, streamed):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
    read = {"type": "function", "name": "read", "parameters": {"type": "object"}}
    tools = [patch, {"type": "namespace", "name": "files", "description": "Files.", "tools": [read, patch]}]

    async def agent(client):
        if streamed:
            events = [each async for each in await client.responses.create(input="Go.", tools=tools, stream=True)]
            assert [each.input for each in events if each.type == "response.custom_tool_call_input.done"] == ["é\n"] * 2
        first = events[-1].response if streamed else await client.responses.create(input="Go.", tools=tools)
        openai.types.responses.Response.model_validate(first.model_dump(by_alias=True))
        named = [(each.type, each.namespace, each.name) for each in first.output]
        custom = "custom_tool_call"
        assert named == [(custom, None, "patch"), ("function_call", "files", "read"), (custom, "files", "patch")]
        results = [{"type": f"{each.type}_output", "call_id": each.call_id, "output": "ok"} for each in first.output]
        await client.responses.create(input=[{"role": "user", "content": "Go."}, *first.output, *results], tools=tools)

    text = '{"input": "é\\n"}'
    made = [tool_call(*each) for each in [("patch", text), ("files__read", {}), ("files__patch", text)]]
    calls = [each["tool_calls"][0] for each in made]
    played = table(agent_env(agent), [{"content": None, "tool_calls": calls}, "Done."])
    await played.rollout()
    sent = played.servers.requests[1]
    assert [tool["function"]["name"] for tool in sent["tools"]] == ["patch", "files__read", "files__patch"]
    assert "a+" in sent["tools"][0]["function"]["description"]
    assert sent["messages"][1]["tool_calls"] == calls
    assert [each["tool_call_id"] for each in sent["messages"][2:]] == [call["id"] for call in calls]


async def test_a_sync_client_that_runs_into_the_turn_limit_is_scored_as_truncated(table):
    def rollout(example, policy):
        assert threading.current_thread() is not threading.main_thread()
        endpoint, messages = policy.endpoint(), example["prompt"]
        with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
            while True:
                messages.append(client.chat.completions.create(model="any", messages=messages).choices[0].message)

    rollout = await table(
        Env(["hi"], rollout=rollout, rewards=lambda reply: reply == "b"), "abc", max_turns=2
    ).rollout()
    assert (rollout.calls, rollout.truncated, rollout.reward) == (2, True, 1)


async def test_the_key_dies_with_the_rollout_and_its_unfinished_call_is_stopped(table):
    begun, stopped, left = asyncio.Event(), asyncio.Event(), []

    async def script(request):
        try:
            if request["messages"] == HELLO:
                begun.set()
                await asyncio.Event().wait()
            return "a"
        except asyncio.CancelledError:
            stopped.set()
            raise

    async def rollout(example, policy):
        endpoint = await policy.endpoint()
        client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        left.extend([client, asyncio.create_task(client.chat.completions.create(model="any", messages=HELLO))])
        await begun.wait()
        await policy.chat("done")

    assert (await table(Env(["hi"], rollout=rollout, rewards=lambda: 1), script).rollout()).calls == 1
    client, unfinished = left
    with pytest.raises(openai.BadRequestError, match="the rollout has ended"):
        await unfinished
    assert stopped.is_set()
    with pytest.raises(openai.AuthenticationError):
        await client.chat.completions.create(model="any", messages=HELLO)
    await client.close()


async def test_a_bad_request_is_refused_and_says_why(table):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}]}
    cases = [
        ("chat/completions", {"content": b"{"}, 400, "truncated"),
        ("chat/completions", {"json": {"messages": []}}, 400, "$.messages"),
        ("chat/completions", {"json": {"messages": HELLO, "n": 0}}, 400, "$.n"),
        ("chat/completions", {"json": {"messages": [image]}}, 400, "nothing is fetched"),
        ("responses", {"json": {"input": "hi", "tools": [{"type": "web_search"}]}}, 400, "web_search are not served"),
        ("responses", {"json": {"input": [{"type": "function_call"}]}}, 400, "lacks its 'name'"),
        ("embeddings", {"json": {}}, 404, "/v1/responses"),
        ("chat/completions", {"json": {"messages": HELLO}, "headers": {"Authorization": ""}}, 401, "no running"),
    ]

    async def agent(client):
        options = {"base_url": str(client.base_url), "headers": client.auth_headers, "trust_env": False}
        async with httpx.AsyncClient(**options) as plain:
            for path, request, status, message in cases:
                response = await plain.post(path, **request)
                assert (response.status_code, message in response.json()["error"]["message"]) == (status, True), path
        await client.chat.completions.create(model="any", messages=HELLO)

    assert (await table(agent_env(agent)).rollout()).calls == 1


async def test_a_call_whose_agent_hangs_up_is_stopped_and_not_recorded(table):
    begun, stopped = asyncio.Event(), asyncio.Event()

    async def script(request):
        if not begun.is_set():
            begun.set()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()
        return "a"

    async def agent(client):
        given_up = asyncio.create_task(client.chat.completions.create(model="any", messages=HELLO))
        await begun.wait()
        given_up.cancel()
        await stopped.wait()
        await client.chat.completions.create(model="any", messages=HELLO)

    assert (await table(agent_env(agent), script).rollout()).calls == 1


async def test_another_protocol_needs_only_its_translation_and_a_line_in_the_table(table, monkeypatch):
    class Asking(AgentProtocol):
        def calls(self):
            return [CallRequest(messages=[{"role": "user", "content": self.body["ask"]}])]

        def response(self, replies):
            return {"type": "said", "text": replies[0].text}

        def events(self, response):
            yield response

    async def agent(client):
        whole = await client.post("/ask", body={"ask": "one"}, cast_to=str)
        streamed = await client.post("/ask", body={"ask": "two", "stream": True}, cast_to=str)
        assert whole == '{"type":"said","text":"one"}'
        assert streamed == 'event: said\ndata: {"type":"said","text":"two"}\n\n'

    monkeypatch.setitem(routes.PROTOCOLS, "/ask", Asking)
    assert (await table(agent_env(agent), lambda request: request["messages"][0]["content"]).rollout()).calls == 2
