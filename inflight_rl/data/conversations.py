"""A stored rollout as the conversations that the model had, in the form that `rl sft` reads."""

from itertools import pairwise
from typing import Any

import msgspec

from contracts.records import Body, Group, Message
from contracts.store.checked_json import MALFORMED
from inflight_common.errors import RunError


def recorded_conversations(group: Group, body: Body, rollout: int) -> list[dict[str, Any]]:
    """Each has `messages` and `tools`, and perhaps `chat_template_kwargs`. Empty if a call was no plain chat."""
    try:
        return _recorded(body, rollout)
    except (*MALFORMED, IndexError):
        raise RunError(
            f"the conversations of group {group.group_id} don't fit it. Whatever wrote its batch is at fault."
        ) from None


def _recorded(body: Body, rollout: int) -> list[dict[str, Any]]:
    assert body.conversations is not None
    transcript, found = body.messages(rollout), []
    for each in body.conversations[rollout]:
        if each.messages is None:
            messages = transcript[each.start : each.start + each.replies[-1] + 1]
        else:
            messages = body.decode_messages(each.messages)
        options = {} if each.options is None else msgspec.json.decode(body.options[each.options], type=dict[str, Any])
        found.append({"messages": _weighted(messages, each.replies), "tools": [], **options})
    return found


def inferred_conversations(body: Body, rollout: int) -> list[dict[str, Any]]:
    """For a group that recorded none. Empty unless its transcript and its calls leave one reading."""
    messages = body.messages(rollout)
    said = [at for at, message in enumerate(messages) if message.get("role") == "assistant"]
    prompts = [prompt for call, prompt in zip(body.calls, body.prompts(), strict=True) if call.rollout == rollout]
    if len(prompts) == 1 and said[-1:] == [len(messages) - 1]:
        said = said[-1:]  # the others are worked examples
    grew = all(later != earlier and later.startswith(earlier) for earlier, later in pairwise(prompts))
    if not (said and said[0] and grew and len(said) == len(prompts)):
        return []
    return [{"messages": _weighted(messages[: said[-1] + 1], said), "tools": []}]


def uses_tools(body: Body) -> bool:
    messages = (message for rollout in range(len(body.transcripts)) for message in body.messages(rollout))
    return any(message.get("tool_calls") or message.get("role") == "tool" for message in messages)


def _weighted(messages: list[Message], replies: list[int]) -> list[Message]:
    weighted = [{key: value for key, value in message.items() if key != "weight"} for message in messages]
    for at, message in enumerate(weighted):
        if message.get("role") == "assistant" and at not in replies:
            message["weight"] = 0
    return weighted
