"""/v1/messages, which is Anthropic's Messages API, as a chat call."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from contracts.records import Message
from orchestrator.worker.envs.agents.protocol import (
    AgentProtocol,
    CallRequest,
    Json,
    Refusal,
    RequestError,
    arguments_of,
    content_of,
    new_id,
    parse,
    text_of,
    with_one_system_message,
)
from orchestrator.worker.envs.interface import Reply

_BILLING_HEADER = "x-anthropic-billing-header"  # Claude Code's; its hash would make each prompt's first tokens differ
_STOP_REASONS = {"tool_calls": "tool_use", "length": "max_tokens"}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    source: Json = {}
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "str | list[_Block] | None" = None


class _Turn(Struct):
    role: str
    content: str | list[_Block]


class _Tool(Struct):
    name: str
    description: str | None = None
    input_schema: Json | None = None


class _Request(Struct):
    messages: Annotated[list[_Turn], Meta(min_length=1)]
    system: str | list[_Block] = ""
    tools: list[_Tool] = []
    tool_choice: Json = {}
    stop_sequences: list[str] = []


class Messages(AgentProtocol):
    def calls(self) -> list[CallRequest]:
        request = parse(self.body, _Request)
        turns = [_Turn("system", request.system), *request.messages]
        messages = with_one_system_message([message for turn in turns for message in _messages(turn)])
        tools = [] if request.tool_choice.get("type") == "none" else list(map(_chat_tool, request.tools))
        return [CallRequest(messages=messages, tools=tools, stop=request.stop_sequences)]

    def response(self, replies: Sequence[Reply]) -> Json:
        [reply] = replies
        ended = "stop_sequence" if reply.dropped_stop else "end_turn"
        stop_reason = _STOP_REASONS.get(reply.finish_reason, ended)
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.policy.model,
            "content": list(_blocks(reply.as_served())),
            "stop_reason": stop_reason,
            "stop_sequence": reply.dropped_stop if stop_reason == "stop_sequence" else None,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
        }

    def events(self, response: Json) -> Iterator[Json]:
        stop = {name: response[name] for name in ("stop_reason", "stop_sequence")}
        begun: Json = {"content": [], **dict.fromkeys(stop), "usage": {**response["usage"], "output_tokens": 0}}
        yield {"type": "message_start", "message": response | begun}
        for index, block in enumerate(response["content"]):
            empty, delta = _in_two(block)
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": stop, "usage": response["usage"]}
        yield {"type": "message_stop"}

    def keep_alive(self) -> Iterator[Json]:
        yield {"type": "ping"}

    @staticmethod
    def error(refusal: Refusal) -> Json:
        # By these words its agents know to shorten their history.
        message = f"prompt is too long: {refusal.message}" if refusal.is_too_long else refusal.message
        kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


def _messages(turn: _Turn) -> Iterator[Message]:
    """Each result of a tool is a message of its own, before whatever else the turn says."""
    blocks = [_Block("text", turn.content)] if isinstance(turn.content, str) else turn.content
    message: Message = {"role": turn.role}
    parts = []
    for block in blocks:
        if block.type == "tool_result":
            content = content_of(list(map(_part, block.content)) if isinstance(block.content, list) else block.content)
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
        elif block.type == "tool_use":
            function = {"name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)}
            message.setdefault("tool_calls", []).append({"id": block.id, "type": "function", "function": function})
        elif block.type == "thinking":
            message["reasoning"] = message.get("reasoning", "") + block.thinking
        elif not (turn.role == "system" and block.text.startswith(_BILLING_HEADER)):
            parts.append(_part(block))
    content = content_of(parts)
    if content or turn.role == "assistant" or (parts and turn.role == "user"):
        yield message | {"content": content}


def _part(block: _Block) -> Json:
    if block.type == "text":
        return {"type": "text", "text": block.text}
    if block.type != "image":
        raise RequestError(f"Blocks of the type {block.type} are not served: only text, images, thinking and tools.")
    source = block.source
    if source.get("type") != "base64":
        raise RequestError('An image\'s source must have the type "base64", since nothing is fetched.')
    return {"type": "image_url", "image_url": {"url": f"data:{source.get('media_type')};base64,{source.get('data')}"}}


def _chat_tool(tool: _Tool) -> Json:
    if tool.input_schema is None:
        raise RequestError(f"The tool {tool.name} has no input_schema. Anthropic's own tools are not served.")
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function}


def _blocks(message: Message) -> Iterator[Json]:
    if thought := message.get("reasoning"):
        yield {"type": "thinking", "thinking": thought, "signature": "unsigned"}  # clients drop a block with none
    if text := text_of(message.get("content")):
        yield {"type": "text", "text": text}
    for call in message.get("tool_calls") or []:
        function = call["function"]
        yield {"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments_of(function)}


def _in_two(block: Json) -> tuple[Json, Json]:
    """What a block lacks as it starts, and the delta that brings it."""
    if (kind := block["type"]) == "tool_use":
        return {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    return {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
