"""/v1/responses, as a chat call: text, images and function tools."""

import time
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct

from contracts.records import Message
from orchestrator.worker.envs.agents.protocol import (
    AgentProtocol,
    CallRequest,
    Json,
    RequestError,
    content_of,
    new_id,
    parse,
    plain_message,
    text_of,
)
from orchestrator.worker.envs.interface import Policy, Reply

_histories: WeakKeyDictionary[Policy, dict[str, list[Json]]] = WeakKeyDictionary()  # by response id


class _Request(Struct):
    input: str | list[Json]
    instructions: str = ""
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    previous_response_id: str | None = None


class Responses(AgentProtocol):
    def calls(self) -> list[CallRequest]:
        request = self._request = parse(self.body, _Request)
        self._items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
        if previous := request.previous_response_id:
            if (history := _histories.get(self.policy, {}).get(previous)) is None:
                raise RequestError(f"This rollout has no response {previous}.")
            self._items = [*history, *self._items]
        system = [{"role": "system", "content": request.instructions}] if request.instructions else []
        tools = [] if request.tool_choice == "none" else [_chat_tool(tool) for tool in request.tools]
        return [CallRequest(messages=[*system, *_messages(self._items)], tools=tools)]

    def response(self, replies: Sequence[Reply]) -> Json:
        [reply] = replies
        response_id, output, cut = new_id("resp_"), _output(reply), reply.finish_reason == "length"
        _histories.setdefault(self.policy, {})[response_id] = [*self._items, *output]
        return {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.policy.model,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": self._request.tool_choice,
            "tools": self._request.tools,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def events(self, response: Json) -> Iterator[Json]:
        for number, (kind, fields) in enumerate(_events(response)):
            yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def as_completed(response: Json) -> Json:
    output = [{**item, "status": "completed"} if "status" in item else item for item in response["output"]]
    return {**response, "status": "completed", "incomplete_details": None, "output": output}


def _messages(items: Sequence[Json]) -> list[Message]:
    """The reasoning, text and calls of one reply are separate items, and become one message again."""
    messages: list[Message] = []

    def assistant(joins: bool) -> Message:
        if not (joins and messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    before = None
    for item in items:
        kind = item.get("type") or "message"
        try:
            if kind == "reasoning":
                assistant(joins=False)["reasoning"] = text_of(item.get("content") or item.get("summary"))
            elif kind == "message" and item["role"] == "assistant":
                assistant(joins=before == "reasoning")["content"] = text_of(item["content"])
            elif kind == "message":
                messages.append(plain_message({"role": item["role"], "content": item["content"]}))
            elif kind == "function_call":
                function = {"name": item["name"], "arguments": item["arguments"]}
                call = {"id": item["call_id"], "type": "function", "function": function}
                assistant(joins=True).setdefault("tool_calls", []).append(call)
            elif kind == "function_call_output":
                messages.append(
                    {"role": "tool", "tool_call_id": item["call_id"], "content": content_of(item["output"])}
                )
            else:
                raise RequestError(f"Input items of the type {kind} are not served: only text and function calls.")
        except KeyError as error:
            raise RequestError(f"An input item of the type {kind} lacks its {error}.") from None
        before = kind
    return messages


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = {**response, "status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": begun}
    for index, item in enumerate(response["output"]):
        where = {"output_index": index, "item_id": item["id"]}
        empty: dict[str, Any] = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": {**item, **empty}}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", {**where, "delta": item["arguments"]}
            yield "function_call_arguments.done", {**where, "name": item["name"], "arguments": item["arguments"]}
        elif item["type"] == "message":
            part, where = item["content"][0], {**where, "content_index": 0}
            yield "content_part.added", {**where, "part": {**part, "text": ""}}
            yield "output_text.delta", {**where, "delta": part["text"], "logprobs": []}
            yield "output_text.done", {**where, "text": part["text"], "logprobs": []}
            yield "content_part.done", {**where, "part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _chat_tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        raise RequestError(f"Tools of the type {tool.get('type')} are not served: only functions.")
    return {"type": "function", "function": tool}


def _output(reply: Reply) -> list[Json]:
    items: list[Json] = []
    calls = reply.message.get("tool_calls") or []
    if thought := reply.message.get("reasoning"):
        items.append({"type": "reasoning", "id": new_id("rs_"), "summary": [{"type": "summary_text", "text": thought}]})
    if reply.text or not calls:
        text = {"type": "output_text", "text": reply.as_served()["content"], "annotations": []}
        status = "incomplete" if reply.finish_reason == "length" else "completed"
        items.append(
            {"type": "message", "id": new_id("msg_"), "role": "assistant", "status": status, "content": [text]}
        )
    for call in calls:
        named = {"call_id": call["id"], "name": call["function"]["name"], "arguments": call["function"]["arguments"]}
        items.append({"type": "function_call", "id": new_id("fc_"), "status": "completed", **named})
    return items
