"""What a chat template does, as told by the tokens of a few conversations that it has rendered."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from contracts.records import Message
from orchestrator.worker.envs.notices import warn_once
from orchestrator.worker.envs.thinking import CLOSING_TAGS, THINKING_TAGS, split_thinking

_QUESTION: Message = {"role": "user", "content": "a"}
_CHAT: list[Message] = [_QUESTION, {"role": "assistant", "content": "b"}, _QUESTION]
SAMPLE_CHATS = ([{"role": "system", "content": "c"}, *_CHAT], _CHAT)  # some templates refuse the first
SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}},
    }
]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SAMPLE_TOOL_CHAT: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "e"},
]

_TAG = re.compile(r"<(?!0x)[^<>\s]+>|\[/?\w+\]")  # <0x0A> is a byte
_USUAL_SPECIAL_TOKEN = r"<[|\uff5c][\w\u2581]{1,40}[|\uff5c]>"
_PLACEHOLDER = re.compile(r"<\|?\w{0,20}(?:image|video)\w{0,20}\|?>|\[IMG\]")
_OPENING = "|".join(map(re.escape, CLOSING_TAGS))
_OPENS_TURN = re.compile(rf"\s*+\w*+\s*+((?:{_OPENING}).*)", re.DOTALL)  # after the role's name, if it has one
_ENDS_PROMPT = re.compile(rf"((?:{_OPENING})(?:thought)?\s*+)\Z")  # Gemma names its channel
_ZERO_WIDTH_SPACE = "\u200b"


class ChatTemplate:
    """`chat` has the tokens of one of `SAMPLE_CHATS` by their spelling, and `tool_chat` those of the one with tools."""

    def __init__(self, chat: Mapping[str, int], tool_chat: Iterable[str] = ()) -> None:
        tags = set(filter(_TAG.fullmatch, chat))
        # A pair such as <answer> and </answer> is for the model to write. <s> and </s> are not.
        pairs = {tag for end in tags if re.fullmatch(r"</\w\w+>", end) for tag in (end, end.replace("/", ""))}
        self.turn_tokens = {tag: chat[tag] for tag in tags - pairs - THINKING_TAGS}
        self._turns = re.compile("|".join(map(re.escape, self.turn_tokens)) or "(?!)")
        every_tag = {*tags, *filter(_TAG.fullmatch, tool_chat)}
        self._tags = re.compile("|".join([_USUAL_SPECIAL_TOKEN, *map(re.escape, every_tag)]))

    def escaped(self, messages: list[Message]) -> list[Message]:
        """With no text that the server would read as a turn's bounds, or in a tool's output as any special token.

        Other messages keep the rest, since instructions name tags such as <think> on purpose.
        """
        if not self._tags.search(msgspec.json.encode(messages).decode()):  # far quicker than the walk
            return messages
        return [_escaped(each, self._tags if each.get("role") == "tool" else self._turns) for each in messages]

    def opened_thinking(self, prompt: str) -> str:
        """The end of a rendered prompt, from the tag of the thinking that it leaves open. Empty if there is none."""
        last_turn = max((prompt.rfind(tag) + len(tag) for tag in self.turn_tokens if tag in prompt), default=0)
        opened = _OPENS_TURN.match(prompt, last_turn) or _ENDS_PROMPT.search(prompt, last_turn)
        return opened[1] if opened and split_thinking(opened[1]).unfinished else ""

    def without_turn_tokens(self, text: str, ids: Iterable[int]) -> str:
        """They are no part of what the model said. `ids` tell them from the same letters in other tokens."""
        if self._turns.search(text):
            sampled = set(ids)
            return self._turns.sub(lambda tag: "" if self.turn_tokens[tag[0]] in sampled else tag[0], text)
        return text


def without_placeholders(messages: list[Message]) -> list[Message]:
    """A text that spells one, such as <image>, would claim a place that belongs to an image."""
    return [_escaped(each, _PLACEHOLDER) for each in messages]


def _escaped(value: Any, tags: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(inner, tags) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escaped(inner, tags) for inner in value]
    return tags.sub(_as_text, value) if isinstance(value, str) else value


def _as_text(tag: re.Match[str]) -> str:
    warn_once(
        "a message or a tool's output spells one of the model's special tokens. So that it stays text, and can't pass "
        "for a turn, the model reads it with a zero-width space inside."
    )
    return tag[0][0] + _ZERO_WIDTH_SPACE + tag[0][1:]
