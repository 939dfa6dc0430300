"""Tool calls in the Hermes format, `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, read as vLLM does."""

import json
import uuid
from typing import Any

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def split_tool_calls(text: str) -> tuple[str, list[dict[str, Any]]]:
    """The text before the first call, and the calls. One malformed call leaves the whole text as it is."""
    try:
        calls = [json.loads(piece.partition(_OPEN)[2]) for piece in text.split(_CLOSE) if _OPEN in piece]
        functions = [
            {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)} for call in calls
        ]
        for function in functions:
            (function["name"] + function["arguments"]).encode()  # a name that is no text, or half a surrogate pair
    except (ValueError, KeyError, TypeError, RecursionError):
        return text, []
    return text.partition(_OPEN)[0], [
        {"id": f"chatcmpl-tool-{uuid.uuid4().hex}", "type": "function", "function": function} for function in functions
    ]


def certain_content(text: str) -> str:
    """The part of an unfinished reply that can't turn out to belong to a call."""
    text = text.partition(_OPEN)[0]
    start = text.rfind(_OPEN[0])
    return text[:start] if start >= 0 and _OPEN.startswith(text[start:]) else text
