"""Which messages each call was sent, and with which tools, so that a rollout can become demonstrations.

A stored transcript can't tell: it is whatever the environment returned, and holds no tools.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from contracts.records import Conversation, Message
from inflight_common.secrets import redact_json
from orchestrator.worker.calls.images import StoredImage, by_reference

Options = dict[str, Any]  # `tools` and `chat_template_kwargs`, where a call had them


@dataclass(slots=True)
class Chat:
    messages: list[Message]  # the last is a reply
    replies: list[int]
    options: Options


class Chats:
    """A call joins a chat only if that leaves every earlier reply as it was written, under the prompt that it had."""

    def __init__(self) -> None:
        self._chats: list[Chat] = []
        self._is_plain = True

    def add(self, prompt: list[Message], reply: Message, options: Options) -> None:
        messages = [*prompt, dict(reply)]
        for chat in reversed(self._chats):
            if chat.options == options and _holds(prompt, 0, chat.messages):
                chat.messages = messages
                chat.replies.append(len(prompt))
                return
        self._chats.append(Chat(messages, [len(prompt)], options))

    def note_continuation(self) -> None:
        """A call continued a text, or a reply that its caller began. Messages can't say what the model wrote of it."""
        self._is_plain = False

    def all(self) -> list[Chat]:
        return self._chats if self._is_plain else []


def encode_conversations(
    rollouts: Sequence[tuple[Chats, Sequence[Message]]], images: Mapping[str, StoredImage]
) -> tuple[list[list[Conversation]], list[bytes]]:
    """`Body.conversations` and `Body.options`, from each rollout's chats and the transcript that is stored for it."""
    options: list[Options] = []
    encoded: list[list[Conversation]] = []
    for chats, transcript in rollouts:
        encoded.append([])
        start = 0
        for chat in chats.all():
            if chat.options and chat.options not in options:
                options.append(chat.options)
            stored = Conversation(replies=chat.replies, options=options.index(chat.options) if chat.options else None)
            if _holds(transcript, start, chat.messages):
                stored.start, start = start, start + len(chat.messages)
            else:
                (stored.messages,) = stored_json([chat.messages], images)
            encoded[-1].append(stored)
    return encoded, stored_json(options, {}) if options else []


def stored_json(values: Sequence[object], images: Mapping[str, StoredImage]) -> list[bytes]:
    return redact_json(by_reference((msgspec.json.encode(value, enc_hook=repr) for value in values), images))


def _holds(messages: Sequence[Message], start: int, chat: list[Message]) -> bool:
    last = start + len(chat) - 1
    try:
        if last >= len(messages) or messages[start:last] != chat[:-1]:
            return False
        return messages[last] == chat[-1] or _as_written(messages[last]) == _as_written(chat[-1])
    except (AttributeError, KeyError, TypeError, ValueError):  # an environment may put anything in a message
        return False


def _as_written(reply: Message) -> tuple[object, ...]:
    """Clients add and rename fields as they send a reply back."""
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in reply.get("tool_calls") or []]
    reasoning = reply.get("reasoning") or reply.get("reasoning_content") or ""
    return reply.get("role"), reply.get("content") or "", reasoning, calls
