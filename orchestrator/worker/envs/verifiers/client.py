"""A verifiers client that asks our policy."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import verifiers as vf
from verifiers.types import Response, ResponseMessage, ResponseTokens, ToolCall, Usage
from verifiers.utils import response_utils

from contracts.records import Message
from orchestrator.worker.envs.interface import LimitError, Policy, Reply

MODEL = "policy"


class _WithoutThreads:
    """Stands in for asyncio where verifiers hands each reply to a thread, only to put its lists into a dict."""

    async def to_thread(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(asyncio, name)


response_utils.asyncio = _WithoutThreads()


class PolicyClient(vf.OpenAIChatCompletionsClient):  # type: ignore[misc]
    """Keeps verifiers' own way to write messages and tools, and skips the `openai` client's costly parsing."""

    def __init__(self, policy: Policy, separate_reasoning: bool) -> None:
        super().__init__(None)
        self._separate_reasoning = separate_reasoning
        self._policy = policy

    async def plain_messages(self, messages: Sequence[Any]) -> list[Message]:
        native, _ = await self.to_native_prompt(messages)
        return _without_nulls(native)

    async def get_native_response(
        self, prompt: list[Message], model: str, sampling_args: dict[str, Any], tools: Any = None, **_: Any
    ) -> Reply:
        # Where a turn ends is the environment's business. How tokens are sampled is the config's.
        asked = {**sampling_args, **sampling_args.get("extra_body", {})}
        try:
            reply = await self._policy.chat(_without_nulls(prompt), tools=tools or (), stop=asked.get("stop") or ())
        except LimitError as error:
            raise vf.OverlongPromptError from error
        said = reply.message
        if self._separate_reasoning:
            said = {**said, "content": reply.content, "reasoning": reply.reasoning or None}
        if asked.get("include_stop_str_in_output") and (stop := reply.dropped_stop):
            said = {**said, "content": (said["content"] or "").removesuffix(stop) + stop}
        return replace(reply, message=said)

    async def raise_from_native_response(self, response: Reply) -> None:
        """An empty reply is something the policy did, so it is scored and trained on like any other."""

    async def from_native_response(self, response: Reply) -> Any:
        said = response.message
        calls = [
            ToolCall(id=call["id"], name=call["function"]["name"], arguments=call["function"]["arguments"])
            for call in said.get("tool_calls") or []
        ]
        tokens = ResponseTokens.model_construct(
            prompt_ids=response.prompt_ids,
            prompt_mask=[0] * len(response.prompt_ids),
            completion_ids=response.completion_ids,
            completion_mask=[1] * len(response.completion_ids),
            completion_logprobs=response.logprobs,
        )
        message = ResponseMessage(
            content=said.get("content") or (None if calls else ""),
            reasoning_content=said.get("reasoning"),
            tool_calls=calls or None,
            finish_reason=response.finish_reason if response.finish_reason in ("length", "tool_calls") else "stop",
            is_truncated=response.finish_reason == "length",
            tokens=tokens if response.completion_ids else None,
        )
        usage = Usage(
            prompt_tokens=response.prompt_tokens,
            reasoning_tokens=0,
            completion_tokens=response.completion_tokens,
            total_tokens=response.prompt_tokens + response.completion_tokens,
        )
        return Response(id="", created=0, model=MODEL, usage=usage, message=message)

    async def close(self) -> None:
        """The worker owns the connections."""


def _without_nulls(messages: list[Message]) -> list[Message]:
    """Chat templates test for keys such as `tool_calls`, and fail on finding them null."""
    return [{k: v for k, v in message.items() if v is not None or k == "content"} for message in messages]
