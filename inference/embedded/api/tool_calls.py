"""Tool calls in the Hermes format: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

import json
import uuid
from typing import Any

_OPEN = "<tool_call>"
_HERMES = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "calls": {"open": _OPEN, "close": "</tool_call>", "repeats": True, "content": "json"},
        "between": {"content": "text"},
    },
}


def split_tool_calls(text: str, pretrained_tokenizer: Any) -> tuple[str, list[dict[str, Any]]]:
    """The text before the first call, and the calls. As in vLLM, one malformed call leaves the whole reply as text."""
    if _OPEN not in text:
        return text, []
    try:
        calls = pretrained_tokenizer.parse_response(text, _HERMES, prefix="")["calls"]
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
