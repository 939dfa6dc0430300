"""From observations to what the model reads, and from what it says to actions."""

import json
import re
from typing import Any

from orchestrator.worker.envs.openenv.sessions import InvalidActionError
from orchestrator.worker.envs.remote.servers import FrameworkError

_FENCED = re.compile(r"```(?:json)?\s*(\{.*?\})\s*```", re.DOTALL)
_BROKEN_TOOL = ("transport_error", "timeout")


class ActionSchema:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = {key: value for key, value in schema.items() if key not in ("title", "description")}
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        self._schema["properties"] = self._fields = fields
        wanted = schema.get("required") or list(fields)
        self._lone_field: str | None = (
            wanted[0] if len(wanted) == 1 and schema.get("title") != "ListToolsAction" else None
        )
        self.has_tools = schema.get("title") in ("Action", "CallToolAction", "ListToolsAction")

    def instructions(self) -> str:
        if self.has_tools:
            return ""
        if self._lone_field and len(self._fields) == 1:
            field = {key: value for key, value in self._fields[self._lone_field].items() if key != "title"}
            definitions = {"$defs": self._schema["$defs"]} if "$defs" in self._schema else {}
            return f"Reply with only your {self._lone_field}: {json.dumps(field | definitions)}"
        return f"Reply with only your action, as JSON that fits this schema: {json.dumps(self._schema)}"

    def parse(self, content: str) -> dict[str, Any]:
        """A JSON object or, where an action needs only one field, that field's value."""
        text = content.strip()
        try:
            value = json.loads(fenced[1] if (fenced := _FENCED.search(text)) else text)
        except (ValueError, RecursionError):
            value = text
        if isinstance(value, dict) and (self._lone_field is None or self._lone_field in value):
            return value
        if self._lone_field is None:
            raise InvalidActionError("it is not a JSON object")
        return {self._lone_field: text if self._fields[self._lone_field].get("type") == "string" else value}


def observation_text(observation: dict[str, Any]) -> str:
    """Its fields that say something. `metadata` may hold the solution, and is shown only if there is nothing else."""
    shown = {key: value for key, value in observation.items() if key != "metadata" and value not in (None, "", [], {})}
    shown = shown or observation.get("metadata") or {}
    if len(shown) == 1 and isinstance(text := next(iter(shown.values())), str):
        return text
    return json.dumps(shown, ensure_ascii=False)


def chat_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {"name": tool["name"], "description": tool.get("description") or "", "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def tool_action(call: dict[str, Any]) -> dict[str, Any]:
    try:
        arguments = json.loads(call["function"]["arguments"] or "{}")
    except ValueError as error:
        raise InvalidActionError(f"its arguments are not JSON: {error}") from None
    return {"type": "call_tool", "tool_name": call["function"]["name"], "arguments": arguments}


def tool_output(observation: dict[str, Any]) -> tuple[str, bool]:
    """What a tool said, and whether the call went wrong."""
    if error := observation.get("error"):
        if error["error_type"] in _BROKEN_TOOL:
            raise FrameworkError(f"the tool {observation.get('tool_name')} failed: {error['message']}")
        return str(error["message"]), True
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(part.get("text", "") for part in result["content"]), bool(result.get("is_error"))
    return (result if isinstance(result, str) else observation_text(observation)), False
