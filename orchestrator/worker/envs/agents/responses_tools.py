"""The Responses API's tools as the plain functions that chat templates know, and the model's calls back again."""

import json
from collections.abc import Iterator, Sequence

from msgspec import Struct

from orchestrator.worker.envs.agents.protocol import Json, RequestError, arguments_of, new_id

_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None  # of a custom tool's text
    tools: "list[Tool]" = []  # of a namespace


class Tools:
    """A custom tool becomes a function of one text, and a tool in a namespace is named NAMESPACE__NAME."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._by_name: dict[str, tuple[str | None, Tool]] = {}
        for namespace, tool in _flattened(tools):
            if tool.type not in ("function", "custom"):
                raise RequestError(f"Tools of the type {tool.type} are not served: only function and custom ones.")
            if (name := _full_name(namespace, tool.name)) in self._by_name:
                raise RequestError(f"Two tools are named {name}.")
            self._by_name[name] = namespace, tool

    def functions(self) -> list[Json]:
        return [{"type": "function", "function": _function(name, tool)} for name, (_, tool) in self._by_name.items()]

    def item(self, call: Json) -> Json:
        """A call to a tool that was not offered goes to the agent as it is."""
        function = call["function"]
        namespace, tool = self._by_name.get(function["name"], (None, Tool("function", function["name"])))
        item = {"status": "completed", "call_id": call["id"], "name": tool.name}
        item |= {"namespace": namespace} if namespace else {}
        if tool.type == "function":
            return {"type": "function_call", "id": new_id("fc_"), **item, "arguments": function["arguments"]}
        text = arguments_of(function).get("input")
        given = text if isinstance(text, str) else function["arguments"]
        return {"type": "custom_tool_call", "id": new_id("ctc_"), **item, "input": given}


def chat_call(item: Json) -> Json:
    name, is_custom = _full_name(item.get("namespace"), item["name"]), item["type"] == "custom_tool_call"
    arguments = json.dumps({"input": item["input"]}, ensure_ascii=False) if is_custom else item["arguments"]
    return {"id": item["call_id"], "type": "function", "function": {"name": name, "arguments": arguments}}


def _flattened(tools: Sequence[Tool]) -> Iterator[tuple[str | None, Tool]]:
    for tool in tools:
        yield from ((tool.name, each) for each in tool.tools) if tool.type == "namespace" else [(None, tool)]


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _function(name: str, tool: Tool) -> Json:
    if tool.type == "function":
        return {"name": name, "description": tool.description, "parameters": tool.parameters}
    # The model is shown the grammar. Sampling under it would bias the gradient.
    grammar = (tool.format or {}).get("definition")
    lines = tool.description, grammar and f"The input follows this grammar:\n{grammar}"
    return {"name": name, "description": "\n".join(filter(None, lines)) or None, "parameters": _ONE_TEXT}
