"""What the OpenAI routes have in common."""

import secrets
from typing import Any, TypeVar

import msgspec

from contracts.records import Message

Json = dict[str, Any]
T = TypeVar("T")


class RequestError(ValueError):
    """A request that is malformed, or asks for what is not served."""


def parse(body: Json, kind: type[T]) -> T:
    try:
        return msgspec.convert({name: value for name, value in body.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def text_of(content: Any) -> str:
    """Of a string, or of a list of parts."""
    if not isinstance(content, list):
        return str(content or "")
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError("Only text can be trained on. Remove the images, audio and files from the messages.")
    return "\n".join(map(str, texts))


def plain_message(message: Json) -> Message:
    """In the form that every chat template knows."""
    plain = {name: value for name, value in message.items() if value not in (None, [])}
    role = message.get("role")
    return plain | {"role": "system" if role == "developer" else role, "content": text_of(message.get("content"))}
