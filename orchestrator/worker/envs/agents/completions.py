"""/v1/chat/completions and /v1/completions."""

import time
from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from orchestrator.worker.envs.agents.protocol import (
    AgentProtocol,
    CallRequest,
    Json,
    RequestError,
    new_id,
    parse,
    plain_message,
)
from orchestrator.worker.envs.interface import Reply

_MAX_CHOICES = 128


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Generation(Struct, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=_MAX_CHOICES)] = 1
    stop: str | list[str] = []
    include_stop_str_in_output: bool = False
    stream_options: _StreamOptions | None = None


class _Chat(_Generation, kw_only=True):
    messages: Annotated[list[Json], Meta(min_length=1)]
    tools: list[Json] = []
    tool_choice: str | Json = "auto"


class _Completion(_Generation, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1, max_length=2**22)]


class ChatCompletions(AgentProtocol):
    def calls(self) -> list[CallRequest]:
        request = self._request = parse(self.body, _Chat)
        messages = [plain_message(message) for message in request.messages]
        tools = [] if request.tool_choice == "none" else request.tools
        if other := next((tool for tool in tools if tool.get("type", "function") != "function"), None):
            raise RequestError(f"Tools of the type {other['type']} are not served: only functions.")
        return [CallRequest(messages=messages, tools=tools, stop=request.stop)] * request.n

    def response(self, replies: Sequence[Reply]) -> Json:
        said = [{"message": reply.as_served(self._request.include_stop_str_in_output)} for reply in replies]
        return _response(self.policy.model, "chat.completion", replies, self._request.n, said)

    def events(self, response: Json) -> Iterator[Json | str]:
        choices = [part for choice in response["choices"] for part in _deltas(choice)]
        return _chunks({**response, "object": "chat.completion.chunk", "choices": choices}, self._request)


class Completions(AgentProtocol):
    def calls(self) -> list[CallRequest]:
        request = self._request = parse(self.body, _Completion)
        prompt = self.body["prompt"]
        prompts = [prompt] if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt) else prompt
        if any(isinstance(each, int) for each in prompts):
            raise RequestError("`prompt` must be a text, a list of token ids, or a list of those.")
        if len(prompts) * request.n > _MAX_CHOICES:
            raise RequestError(f"A request may ask for up to {_MAX_CHOICES} completions.")
        return [CallRequest(prompt=each, stop=request.stop) for each in prompts for _ in range(request.n)]

    def response(self, replies: Sequence[Reply]) -> Json:
        said = [{"text": reply.as_served(self._request.include_stop_str_in_output)["content"]} for reply in replies]
        return _response(self.policy.model, "text_completion", replies, self._request.n, said)

    def events(self, response: Json) -> Iterator[Json | str]:
        return _chunks(response, self._request)


def _response(model: str, kind: str, replies: Sequence[Reply], n: int, said: list[Json]) -> Json:
    prompt, completion = sum(r.prompt_tokens for r in replies[::n]), sum(r.completion_tokens for r in replies)
    return {
        "id": new_id("cmpl-"),
        "object": kind,
        "created": int(time.time()),
        "model": model,
        "choices": [
            {"index": index, "finish_reason": reply.finish_reason, "logprobs": None, **said[index]}
            for index, reply in enumerate(replies)
        ],
        "usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion},
    }


def _deltas(choice: Json) -> Iterator[Json]:
    delta = {name: value for name, value in choice["message"].items() if value not in (None, [])}
    if "tool_calls" in delta:
        delta["tool_calls"] = [{**call, "index": index} for index, call in enumerate(delta["tool_calls"])]
    yield {"index": choice["index"], "delta": delta, "finish_reason": None}
    yield {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}


def _chunks(response: Json, request: _Generation) -> Iterator[Json | str]:
    head = {name: value for name, value in response.items() if name != "usage"}
    for choice in response["choices"]:
        yield {**head, "choices": [choice]}
    if request.stream_options and request.stream_options.include_usage:
        yield {**response, "choices": []}
    yield "[DONE]"
