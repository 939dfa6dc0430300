"""/v1/responses, as a chat call: text, images and tools."""

import time
from collections.abc import Iterator, Sequence
from itertools import count
from weakref import WeakKeyDictionary

from msgspec import Struct

from contracts.records import Message
from orchestrator.worker.envs.agents.protocol import (
    AgentProtocol,
    CallRequest,
    Json,
    Refusal,
    RequestError,
    content_of,
    new_id,
    parse,
    plain_message,
    text_of,
    with_one_system_message,
)
from orchestrator.worker.envs.agents.responses_tools import Tool, Tools, chat_call
from orchestrator.worker.envs.interface import Policy, Reply

_histories: WeakKeyDictionary[Policy, dict[str, list[Json]]] = WeakKeyDictionary()  # by response id
_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}  # and the field of each that is streamed


class _Request(Struct):
    input: str | list[Json]
    instructions: str = ""
    tools: list[Tool] = []
    tool_choice: str | Json = "auto"
    previous_response_id: str | None = None


class Responses(AgentProtocol):
    def __init__(self, policy: Policy, body: Json) -> None:
        super().__init__(policy, body)
        self._numbers, self._has_begun = count(), False  # of its stream
        self._begun = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": policy.model,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": body.get("tool_choice") or "auto",
            "tools": body.get("tools") or [],
        }

    def calls(self) -> list[CallRequest]:
        request = parse(self.body, _Request)
        self._items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
        if previous := request.previous_response_id:
            if (history := _histories.get(self.policy, {}).get(previous)) is None:
                raise RequestError(f"This rollout has no response {previous}.")
            self._items = [*history, *self._items]
        system = [{"role": "system", "content": request.instructions}] if request.instructions else []
        self._tools = Tools(request.tools)
        tools = [] if request.tool_choice == "none" else self._tools.functions()
        return [CallRequest(messages=with_one_system_message([*system, *_messages(self._items)]), tools=tools)]

    def response(self, replies: Sequence[Reply]) -> Json:
        [reply] = replies
        output, cut = _output(reply, self._tools), reply.finish_reason == "length"
        _histories.setdefault(self.policy, {})[str(self._begun["id"])] = [*self._items, *output]
        return {
            **self._begun,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def events(self, response: Json) -> Iterator[Json]:
        yield from () if self._has_begun else self.keep_alive()
        yield from (self._event(kind, **fields) for kind, fields in _events(response))

    def keep_alive(self) -> Iterator[Json]:
        """Codex takes a stream of comments for an idle one."""
        kind, self._has_begun = "in_progress" if self._has_begun else "created", True
        yield self._event(kind, response=self._begun)

    def failure_event(self, refusal: Refusal) -> Json:
        """Codex reads the response's error, and OpenAI's client raises the event's."""
        error = self.error(refusal)
        return self._event("failed", response={**self._begun, "status": "failed", **error}, **error)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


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
            elif kind in ("function_call", "custom_tool_call"):
                assistant(joins=True).setdefault("tool_calls", []).append(chat_call(item))
            elif kind in ("function_call_output", "custom_tool_call_output"):
                messages.append(
                    {"role": "tool", "tool_call_id": item["call_id"], "content": content_of(item["output"])}
                )
            else:
                raise RequestError(f"Input items of the type {kind} are not served: only messages and tool calls.")
        except KeyError as error:
            raise RequestError(f"An input item of the type {kind} lacks its {error}.") from None
        before = kind
    return messages


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    for index, item in enumerate(response["output"]):
        where = {"output_index": index, "item_id": item["id"]}
        field = _CALLS.get(item["type"])
        empty: Json = {field: ""} if field else {"content": []}
        yield "output_item.added", {"output_index": index, "item": {**item, **empty}}
        if field:
            yield f"{item['type']}_{field}.delta", {**where, "delta": item[field]}
            yield f"{item['type']}_{field}.done", {**where, "name": item["name"], field: item[field]}
        elif item["type"] == "message":
            part, where = item["content"][0], {**where, "content_index": 0}
            yield "content_part.added", {**where, "part": {**part, "text": ""}}
            yield "output_text.delta", {**where, "delta": part["text"], "logprobs": []}
            yield "output_text.done", {**where, "text": part["text"], "logprobs": []}
            yield "content_part.done", {**where, "part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _output(reply: Reply, tools: Tools) -> list[Json]:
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
    return [*items, *map(tools.item, calls)]
