"""Chat messages and tools, and the form in which vLLM gives them to a chat template."""

import json
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | msgspec.UnsetType | None = msgspec.UNSET


class Tool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct, kw_only=True):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    role: str
    content: str | list[str | TextPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


def template_message(message: Message) -> dict[str, Any]:
    content = message.content or ""
    if isinstance(content, list):
        content = "\n".join(part if isinstance(part, str) else part.text for part in content)
    reasoning = message.reasoning or message.reasoning_content
    fields = {
        "role": message.role,
        "content": content,
        "tool_calls": [_template_call(call) for call in message.tool_calls or []] or None,
        "reasoning": reasoning,
        "reasoning_content": reasoning,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _template_call(call: ToolCall) -> dict[str, Any]:
    """Templates expect the arguments as an object, where the protocol has JSON text."""
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function = {"name": call.function.name, "arguments": arguments if isinstance(arguments, dict) else {}}
    return {"id": call.id, "type": call.type, "function": function}
