"""/v1/chat/completions and /v1/completions."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from orchestrator.worker.envs.agents.protocol import Json, RequestError, new_id, parse, plain_message
from orchestrator.worker.envs.interface import Policy, Reply

_MAX_CHOICES = 128


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Generation(Struct, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=_MAX_CHOICES)] = 1
    stop: str | list[str] = []
    include_stop_str_in_output: bool = False
    stream_options: _StreamOptions | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class _Chat(_Generation, kw_only=True):
    messages: Annotated[list[Json], Meta(min_length=1)]
    tools: list[Json] = []
    tool_choice: str | Json = "auto"


class _Completion(_Generation, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1, max_length=2**22)]


async def chat(policy: Policy, body: Json) -> Json:
    request = parse(body, _Chat)
    messages = [plain_message(message) for message in request.messages]
    tools = [] if request.tool_choice == "none" else request.tools
    replies = await asyncio.gather(*(policy.chat(messages, tools=tools, stop=request.stops) for _ in range(request.n)))
    said = [{"message": reply.as_served(request.include_stop_str_in_output)} for reply in replies]
    return _whole(policy, "chat.completion", replies, request.n, said)


async def complete(policy: Policy, body: Json) -> Json:
    request = parse(body, _Completion)
    prompt = body["prompt"]
    prompts = [prompt] if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt) else prompt
    if any(isinstance(each, int) for each in prompts):
        raise RequestError("`prompt` must be a text, a list of token ids, or a list of those.")
    if len(prompts) * request.n > _MAX_CHOICES:
        raise RequestError(f"A request may ask for up to {_MAX_CHOICES} completions.")
    calls = (policy.complete(each, stop=request.stops) for each in prompts for _ in range(request.n))
    replies = await asyncio.gather(*calls)
    said = [{"text": reply.as_served(request.include_stop_str_in_output)["content"]} for reply in replies]
    return _whole(policy, "text_completion", replies, request.n, said)


def chunks(whole: Json, body: Json) -> Iterator[Json | str]:
    head = {name: value for name, value in whole.items() if name != "usage"}
    if whole["object"] == "chat.completion":
        head["object"] = "chat.completion.chunk"
    for choice in whole["choices"]:
        if "message" not in choice:
            yield {**head, "choices": [choice]}
            continue
        delta = {name: value for name, value in choice["message"].items() if value not in (None, [])}
        if "tool_calls" in delta:
            delta["tool_calls"] = [{**call, "index": index} for index, call in enumerate(delta["tool_calls"])]
        for part, finish_reason in ((delta, None), ({}, choice["finish_reason"])):
            yield {**head, "choices": [{"index": choice["index"], "delta": part, "finish_reason": finish_reason}]}
    if (body.get("stream_options") or {}).get("include_usage"):
        yield {**head, "choices": [], "usage": whole["usage"]}
    yield "[DONE]"


def _whole(
    policy: Policy,
    kind: Literal["chat.completion", "text_completion"],
    replies: Sequence[Reply],
    n: int,
    said: list[Json],
) -> Json:
    prompt, completion = sum(r.prompt_tokens for r in replies[::n]), sum(r.completion_tokens for r in replies)
    return {
        "id": new_id("cmpl-"),
        "object": kind,
        "created": int(time.time()),
        "model": policy.model,
        "choices": [
            {"index": index, "finish_reason": reply.finish_reason, "logprobs": None, **said[index]}
            for index, reply in enumerate(replies)
        ],
        "usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion},
    }
