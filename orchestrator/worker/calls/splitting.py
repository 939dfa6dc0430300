"""Splits a server's reply into reasoning, content and tool calls. Every grader and adapter gets the result."""

import re
from collections.abc import Sequence
from typing import Any

from contracts.records import Message
from inflight_common.tool_calls import split_tool_calls
from orchestrator.protocol.replies import Choice
from orchestrator.worker.envs.thinking import Parts, split_thinking

# How a call starts, in the formats of models that think.
_CALL = re.compile(
    r"<(?:seed:|\|)?tool_call>|\[TOOL_CALLS\]|<\|tool_call_begin\|>|<\uff5ctool\u2581call\u2581begin\uff5c>|<invoke "
)
_CLOSING_TAG = re.compile(r"\s*(</[^<>]+>|\[/[^\[\]]+\])\s*")


def closed_by_stop(text: str, choice: Choice) -> str:
    """The stop string that ended a reply, if it closes a tag in `text`. Servers leave it out."""
    stop = choice.stop_reason
    if not isinstance(stop, str) or not (tag := _CLOSING_TAG.fullmatch(stop)):
        return ""
    return stop if text.rfind(tag[1].replace("/", "", 1)) > text.rfind(tag[1]) else ""


def split_reply(
    choice: Choice, begun: str, *, has_tools: bool, callers_stops: Sequence[str], separate: bool
) -> tuple[Message, Parts]:
    """`begun` is what the prompt holds of the reply: a tag of the template's, or a start that the caller wrote."""
    said, cut_off = choice.message, choice.finish_reason == "length"
    calls: list[dict[str, Any]] = said.get("tool_calls") or []
    text, reasoning = said.get("content") or "", choice.reasoning
    as_sampled = not calls  # whether `text` still holds any calls, unparsed
    if choice.text:
        whole = split_thinking(begun + choice.text, cut_off)
        if whole.reasoning is not None and (not calls or whole.unfinished or _CALL.search(whole.reasoning)):
            # Where only the closing tag had gone, the server has a reasoning parser, which found an empty thought.
            separate = separate or bool(reasoning) or not (calls or whole.unfinished)
            text, reasoning, as_sampled = choice.text, "", True

    text = (split_thinking(begun).content if reasoning else begun) + text
    closing = closed_by_stop(text, choice)
    if reasoning:
        parts = Parts(reasoning.strip(), (text + closing).lstrip(), unfinished=cut_off and not (text or calls))
    else:
        parts = split_thinking(text + closing, cut_off)
    if parts.unfinished:
        calls = []
    elif has_tools and as_sampled and parts.reasoning is not None:
        before, calls = _calls_in(parts.content, calls)
        if calls:
            text, closing = (text + closing).removesuffix(parts.content[len(before) :]), ""
            parts = Parts(parts.reasoning, before)

    # Thinking that never ended is kept from graders even where they get the rest, or they would take it for an answer.
    separate = separate or bool(reasoning) or parts.unfinished
    content = parts.content if separate else text + closing
    if closing in callers_stops:  # who asks for a stop string expects the text without it
        content = content.removesuffix(closing)
    message: Message = {"role": "assistant", "content": None if calls and not content.strip() else content}
    if separate and parts.reasoning:
        message["reasoning"] = parts.reasoning
    return message | ({"tool_calls": calls} if calls else {}), parts


def _calls_in(answer: str, parsed: list[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """The text before the calls that follow the thinking, and those calls. `parsed` has the drafts too, and has them
    first. It is empty if a draft was malformed."""
    before, calls = split_tool_calls(answer)
    starts = [start.start() for start in _CALL.finditer(answer)]
    return (before, calls) if calls or not starts else (answer[: starts[0]], parsed[-len(starts) :])
