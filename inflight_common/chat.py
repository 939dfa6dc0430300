"""Chat messages and tools, and the form in which vLLM gives them to a chat template."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct

_MARK = "\ue000text\ue000"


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


class TextPart(Struct, tag="text"):
    text: str


class ImageUrl(Struct):
    url: str


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl


class Message(Struct):
    role: str
    content: str | list[str | TextPart | ImagePart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @property
    def images(self) -> list[str]:
        """Their URLs."""
        parts = self.content if isinstance(self.content, list) else []
        return [part.image_url.url for part in parts if isinstance(part, ImagePart)]


def template_message(message: Message) -> dict[str, Any]:
    content: Any = message.content or ""
    if isinstance(content, list):
        parts = list(map(_template_part, content))
        content = parts if message.images else "\n".join(part["text"] for part in parts)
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


def chat_renderer(tokenizer: Any) -> Callable[..., str]:
    """`apply_chat_template`, also for a template that shows a text only as a list of parts, as SmolVLM's does."""

    def shows(content: object) -> bool:
        with suppress(Exception):  # a template is a program, and may raise anything
            return _MARK in tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        return False

    shaped = _in_parts if not shows(_MARK) and shows([_template_part(_MARK)]) else list
    return lambda messages, **options: tokenizer.apply_chat_template(shaped(messages), tokenize=False, **options)


def _in_parts(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {**each, "content": [_template_part(each["content"])]} if isinstance(each["content"], str) else each
        for each in messages
    ]


def _template_part(part: str | TextPart | ImagePart) -> dict[str, str]:
    if isinstance(part, ImagePart):
        return {"type": "image"}
    return {"type": "text", "text": part if isinstance(part, str) else part.text}


def _template_call(call: ToolCall) -> dict[str, Any]:
    """Templates expect the arguments as an object, where the protocol has JSON text."""
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function = {"name": call.function.name, "arguments": arguments if isinstance(arguments, dict) else {}}
    return {"id": call.id, "type": call.type, "function": function}
