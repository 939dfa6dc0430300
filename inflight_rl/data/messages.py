"""Environments write messages in many shapes. These read any of them."""

import msgspec

from contracts.limits import MOST_MEGAPIXELS
from inflight_common.images import ImageError, opened, part_url, url_bytes


def as_text(value: object) -> str:
    """Text as it is, nothing as empty text, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else msgspec.json.encode(value).decode()


def content_text(content: object) -> str:
    """A message's `content`, which may be a list of parts."""
    if not isinstance(content, list):
        return as_text(content)
    return "\n".join(map(_part_text, content))


def _part_text(part: object) -> str:
    if (url := part_url(part)) is None:
        return as_text(part.get("text", part) if isinstance(part, dict) else part)
    try:
        with opened(url_bytes(url), MOST_MEGAPIXELS) as image:
            return f"[image, {image.width} by {image.height} pixels]"
    except ImageError as error:
        return f"[{error}]"


def tool_calls(calls: object) -> list[tuple[str, str]]:
    """The name and arguments of each of a message's `tool_calls`, nested as OpenAI's are, flat, or JSON text."""
    found = []
    for call in calls if isinstance(calls, list) else [calls] if calls else []:
        fields = _decoded(call) if isinstance(call, str) else call
        function = fields.get("function", fields) if isinstance(fields, dict) else None
        if isinstance(function, dict) and "name" in function:
            found.append((as_text(function["name"]), as_text(function.get("arguments"))))
        else:
            found.append(("", as_text(call)))
    return found


def _decoded(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
