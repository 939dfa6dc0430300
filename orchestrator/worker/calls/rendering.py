"""Sees to it that a server renders the prompt that was meant, and that nothing of the sampled reply is lost.

It learns the chat template from the server, through vLLM's /tokenize, since a worker need not have the tokenizer. Calls
to a server without that route go as they are.
"""

from typing import Any

import anyio
import msgspec
from msgspec import Struct

from contracts.records import Message
from inflight_common.errors import ConfigError
from inflight_common.http import Connections, TransportError
from orchestrator.protocol.replies import Choice, Completion, decoded
from orchestrator.worker.calls.images import has_images
from orchestrator.worker.envs.chat_template import (
    SAMPLE_CHATS,
    SAMPLE_TOOL_CHAT,
    SAMPLE_TOOLS,
    ChatTemplate,
    without_placeholders,
)
from orchestrator.worker.envs.notices import warn_once
from orchestrator.worker.envs.thinking import CLOSING_TAGS, THINKING_TAGS

# Left out, a server that the user started takes these from the model's generation config or from its own flags.
NEUTRAL_SAMPLING = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0, "frequency_penalty": 0}
_VLLM_FIELDS = {**NEUTRAL_SAMPLING, "watermarking": False, "skip_special_tokens": False, "return_token_ids": True}
_BUSY = (429, 502, 503, 504)
_DETOKENIZE_TIMEOUT_S = 60


class _Tokens(Struct):
    tokens: list[int]
    token_strs: list[str]


class _Text(Struct):
    prompt: str


class Rendering:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._template: ChatTemplate | None = None  # all of a run's servers have the same
        self._hides_tools: set[bool] = set()  # from conversations with a system message, and from those without
        self._asked = False
        self._asking = anyio.Lock()

    async def prepare(self, url: str, request: dict[str, Any]) -> dict[str, Any]:
        if not self._asked:
            async with self._asking:
                if not self._asked:
                    self._template, self._asked = await self._learn_template(url, request), True
        if (template := self._template) is None:
            return request
        if "messages" not in request:
            return _VLLM_FIELDS | request
        if "tools" in request and _has_system(request["messages"]) in self._hides_tools:
            raise ConfigError(
                "the chat template ignores tools, so the model would never see them. Set model.chat_template to a "
                'Jinja file that shows them, or for SmolLM2 to "smollm2-tools", which we ship.'
            )
        escaped = {key: template.escaped(request[key]) for key in ("messages", "tools") if key in request}
        if has_images(request["messages"]):
            escaped["messages"] = without_placeholders(escaped["messages"])
        return _VLLM_FIELDS | request | escaped | {"return_prompt_text": True}

    async def restore(self, url: str, request: dict[str, Any], completion: Completion, most_tokens: int) -> None:
        """Sets `completion.opened_thinking`, and the choice's `text` where a parser may have misread the thinking."""
        choice = completion.choices[0]
        if (template := self._template) is None or not (ids := choice.token_ids):
            return
        prompt = completion.prompt_text or request.get("prompt")
        if not isinstance(prompt, str):
            prompt = await self._detokenize(url, prompt or completion.prompt_token_ids or [])
        completion.opened_thinking = template.opened_thinking(prompt)
        hit_limit = len(ids) >= most_tokens and choice.stop_reason is None
        if choice.finish_reason == "tool_calls" and hit_limit and ids[-1] not in template.turn_tokens.values():
            choice.finish_reason = "length"  # which vLLM 0.32 does not tell once it has found a call
        prefill = str(request["messages"][-1]["content"]) if request.get("continue_final_message") else ""
        if choice.message and _may_be_misread(choice, completion.opened_thinking + prefill):
            stop = choice.stop_reason
            if isinstance(stop, str):
                choice.text = (await self._detokenize(url, ids)).partition(stop)[0]
            else:
                choice.text = await self._detokenize(url, ids if choice.finish_reason == "length" else ids[:-1])
        choice.text = template.without_turn_tokens(choice.text, ids)
        if content := choice.message.get("content"):
            choice.message["content"] = template.without_turn_tokens(content, ids)

    async def _learn_template(self, url: str, request: dict[str, Any]) -> ChatTemplate | None:
        async def tokens(**fields: Any) -> _Tokens | None:
            shared = {key: request[key] for key in ("model", "chat_template_kwargs") if key in request}
            found: _Tokens | None = await self._ask(
                url, "/tokenize", shared | fields | {"return_token_strs": True}, _Tokens
            )
            return found

        spelled: dict[str, int] = {}
        for messages in SAMPLE_CHATS:
            if chat := await tokens(messages=messages):
                spelled.update(zip(chat.token_strs, chat.tokens, strict=False))
                if await tokens(messages=messages, tools=SAMPLE_TOOLS) == chat:
                    self._hides_tools.add(_has_system(messages))
        if not (spelled or await tokens(prompt="a")):  # a model with no chat template refuses the chats too
            warn_once(
                "the server has no /tokenize like vLLM's, so we can't see its chat template. Thinking that the "
                "template opens, tools that it ignores and special tokens in messages all go unnoticed."
            )
            return None
        tool_chat = await tokens(messages=SAMPLE_TOOL_CHAT, tools=SAMPLE_TOOLS)
        return ChatTemplate(spelled, tool_chat.token_strs if tool_chat else ())

    async def _detokenize(self, url: str, ids: list[int]) -> str:
        with anyio.move_on_after(_DETOKENIZE_TIMEOUT_S):
            if text := await self._ask(url, "/detokenize", {"tokens": ids}, _Text):
                return str(text.prompt)
        raise TransportError("/detokenize gave no text")

    async def _ask(self, url: str, route: str, body: dict[str, Any], kind: type) -> Any:
        """None if the server refuses."""
        status, content = await self._connections.post(url.removesuffix("/v1") + route, msgspec.json.encode(body))
        if status in _BUSY:
            raise TransportError(f"{route} answered HTTP {status}")
        return decoded(status, content, kind)


def _has_system(messages: list[Message]) -> bool:
    return any(message.get("role") == "system" for message in messages[:1])


def _may_be_misread(choice: Choice, begun: str) -> bool:
    """A tool parser takes drafts in the thinking for calls, and a reasoning parser may leave no trace of a tag."""
    content = choice.message.get("content") or ""
    if not (choice.reasoning or any(tag in begun or tag in content for tag in THINKING_TAGS)):
        return False
    closed = choice.reasoning or any(tag in content for tag in CLOSING_TAGS.values())
    return bool(choice.message.get("tool_calls")) or not closed
