"""A row as a conversation: its messages, its tools, and the turns to train."""

from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from inflight_common.chat import Message, Tool

T = TypeVar("T")

_ROLES = ("system", "developer", "user", "assistant", "tool")


class BadRowError(Exception):
    """Its message goes after the row's place."""


class _Turn(Message):
    weight: int | float | None = None  # 0 makes an assistant's turn context, as in OpenAI's files


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    trained: list[int]  # indices of the assistant's turns
    tools: list[Tool]
    template_kwargs: dict[str, Any] | None
    is_text: bool  # it came as two strings, which need no chat template


def read_conversation(data: bytes) -> Conversation:
    try:
        row = msgspec.json.decode(data.decode())
    except UnicodeDecodeError:
        raise BadRowError("it is not UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadRowError(f"it is not valid JSON ({str(error).removeprefix('JSON is malformed: ')})") from None
    if not isinstance(row, dict):
        raise BadRowError("it is not a JSON object")
    if row.get("messages") is not None:
        given, messages = 0, _column(row, "messages", list[_Turn])
    elif row.get("prompt") is not None and row.get("completion") is not None:
        prompt = _as_turns(row, "prompt", "user")
        given, messages = len(prompt), prompt + _as_turns(row, "completion", "assistant")
    else:
        raise BadRowError(f"it has neither messages nor prompt and completion, only {list(row)!r:.200}")
    for message in messages:
        if message.role not in _ROLES:
            raise BadRowError(f"the role {message.role!r:.40} is none of {', '.join(_ROLES)}")
        if message.images:
            raise BadRowError("it has an image, and demonstrations can only be text")
        if message.weight not in (None, 0, 1):
            raise BadRowError(f"a message has the weight {message.weight}, which must be 0 or 1")
    # A greeting that opens the conversation has no prompt, so no server would be asked for it.
    turns = enumerate(messages)
    trained = [i for i, each in turns if i >= max(given, 1) and each.role == "assistant" and each.weight != 0]
    if not trained:
        raise BadRowError("it has no turn of the assistant to train on")
    return Conversation(
        list(messages[: trained[-1] + 1]),
        trained,
        _tools(row),
        _column(row, "chat_template_kwargs", dict[str, Any]) if row.get("chat_template_kwargs") else None,
        is_text=not row.get("messages") and all(isinstance(row[key], str) for key in ("prompt", "completion")),
    )


def _as_turns(row: dict[str, Any], name: str, role: str) -> list[_Turn]:
    return [_Turn(role, row[name])] if isinstance(row[name], str) else _column(row, name, list[_Turn])


def _tools(row: dict[str, Any]) -> list[Tool]:
    """Many data sets hold bare function schemas."""
    listed = _column(row, "tools", list[dict[str, Any]]) if row.get("tools") else []
    return _column(
        {"tools": [each if "function" in each else {"function": each} for each in listed]}, "tools", list[Tool]
    )


def _column(row: dict[str, Any], name: str, kind: type[T]) -> T:
    """Parquet files hold what has no fixed shape as JSON text."""
    try:
        value = row[name]
        return msgspec.json.decode(value, type=kind) if isinstance(value, str) else msgspec.convert(value, kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadRowError(f"its {name} can't be read: {error}") from None
