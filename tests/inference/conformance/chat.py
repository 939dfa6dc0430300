"""The chat template and tool calls."""

import json

import httpx

from tests.inference.conformance.harness import COUNTING, TOOL_CALL, TOOLS

QUESTION = [{"role": "user", "content": "count"}]


def test_the_configured_template_replaces_the_models(chat, models):
    reply = chat(QUESTION, {"chat_template_kwargs": {"preamble": "Hear ye."}}, max_tokens=1)
    assert reply.prompt_token_ids == models.tokenizer.encode("Hear ye.") + models.chat_ids(QUESTION)


def test_enable_thinking_reaches_the_template(chat, models):
    reply = chat(QUESTION, {"chat_template_kwargs": {"enable_thinking": False}}, max_tokens=1)
    assert reply.prompt_token_ids == models.chat_ids(QUESTION) + models.tokenizer.encode("<think></think>")


def test_content_may_come_in_parts(chat, models):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    reply = chat([{"role": "user", "content": parts}], max_tokens=1)
    assert reply.prompt_token_ids == models.chat_ids([{"role": "user", "content": "a\nb"}])


def test_tokenize_gives_the_ids_that_a_chat_would_have(server, models):
    reply = httpx.post(f"{server.root}/tokenize", json={"model": server.model, "messages": QUESTION}).json()
    assert reply["tokens"] == models.chat_ids(QUESTION)
    assert reply["count"] == len(reply["tokens"])


def test_a_tool_call_is_parsed_and_keeps_its_ids(chat, models):
    choice = chat("find", tools=TOOLS, temperature=0).choices[0]
    (call,) = choice.message.tool_calls
    assert (call.type, call.function.name, json.loads(call.function.arguments)) == ("function", "look", {"q": "x"})
    assert call.id
    assert not choice.message.content
    assert choice.finish_reason == "tool_calls"
    assert choice.token_ids == [*models.tokenizer.encode(TOOL_CALL), models.tokenizer.eos_token_id]
    assert len(choice.logprobs.content) == len(choice.token_ids)


def test_a_streamed_tool_call_adds_up(chat, models):
    choices = [chunk.choices[0] for chunk in chat("find", tools=TOOLS, temperature=0, stream=True)]
    functions = [call.function for choice in choices for call in choice.delta.tool_calls or []]
    assert "".join(function.name or "" for function in functions) == "look"
    assert json.loads("".join(function.arguments or "" for function in functions)) == {"q": "x"}
    assert not "".join(choice.delta.content or "" for choice in choices)
    assert choices[-1].finish_reason == "tool_calls"
    ids = [token for choice in choices for token in getattr(choice, "token_ids", None) or []]
    assert ids == [*models.tokenizer.encode(TOOL_CALL), models.tokenizer.eos_token_id]


def test_offering_tools_does_not_force_a_call(chat):
    choice = chat("count", tools=TOOLS, temperature=0).choices[0]
    assert (choice.message.content, choice.finish_reason) == (COUNTING, "stop")
    assert not choice.message.tool_calls


def test_a_tool_call_and_its_result_go_back_into_the_prompt(chat, models):
    def history(arguments):
        call = {"id": "call-1", "type": "function", "function": {"name": "look", "arguments": arguments}}
        return [
            {"role": "user", "content": "find"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call-1", "content": "found"},
        ]

    reply = chat(history('{"q": "x"}'), tools=TOOLS, max_tokens=1)
    assert reply.prompt_token_ids == models.chat_ids(history({"q": "x"}), tools=TOOLS)
