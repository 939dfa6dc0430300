"""Fits each call to its server: to `model.max_seq_len` even where the context is larger, and to the chat template."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import anyio
import msgspec
from msgspec import Struct

from inflight_common.http import Connections, TransportError
from orchestrator.protocol.replies import Completion, decoded
from orchestrator.worker.calls.rendering import Rendering
from orchestrator.worker.envs.interface import PromptTooLongError

_CHAT_FIELDS = ("messages", "tools", "chat_template_kwargs", "continue_final_message", "add_generation_prompt")
_PROMPT_FIELDS = ("model", "prompt", "add_special_tokens", *_CHAT_FIELDS)
_PASSING = (429, 500, 502, 503, 504)


class _Model(Struct):
    max_model_len: int | None = None


class _Models(Struct):
    data: list[_Model]


class _Counted(Struct):
    count: int


class Context:
    def __init__(self, connections: Connections, max_seq_len: int) -> None:
        self._connections = connections
        self._max_seq_len = max_seq_len
        self._sizes: dict[str, int] = {}  # 0 for a server that names none, and so has no /tokenize either
        self._asking: dict[str, anyio.Lock] = defaultdict(anyio.Lock)
        self._rendering = Rendering(connections)

    async def fit(self, url: str, request: dict[str, Any]) -> dict[str, Any]:
        """The request, limited as a server with our context would limit it."""
        if size := await self._size(url):
            request = await self._rendering.prepare(url, request)
        if size <= self._max_seq_len or (tokens := await self._count(url, request)) is None:
            return request
        if tokens >= self._max_seq_len:
            raise self._too_long(tokens)
        key = "max_tokens" if "prompt" in request else "max_completion_tokens"
        return {**request, key: min(request.get(key, self._max_seq_len), self._max_seq_len - tokens)}

    async def restore(self, url: str, request: dict[str, Any], completion: Completion) -> bool:
        """Adds what the server left out of a reply. False if the server has gone meanwhile."""
        room = self._max_seq_len - len(completion.prompt_token_ids or [])
        with suppress(TransportError):
            await self._rendering.restore(
                url, request, completion, min(request.get("max_completion_tokens", room), room)
            )
            return True
        return False

    def forget(self, url: str) -> None:
        """It may come back with another context."""
        self._sizes.pop(url, None)

    async def explain(self, url: str, request: dict[str, Any], refusal: str) -> PromptTooLongError:
        """A refusal may give only a lower bound of the prompt's length, or its characters."""
        tokens = await self.count(url, request)
        if tokens is not None and tokens >= self._max_seq_len:
            return self._too_long(tokens)
        return PromptTooLongError(f"the prompt does not fit (model.max_seq_len = {self._max_seq_len}): {refusal}")

    def _too_long(self, tokens: int) -> PromptTooLongError:
        return PromptTooLongError(
            f"the prompt has {tokens} tokens, which leaves no room in model.max_seq_len = {self._max_seq_len}. "
            "Raise that, or shorten the prompt."
        )

    async def _size(self, url: str) -> int:
        if url not in self._sizes:
            async with self._asking[url]:
                if url not in self._sizes:
                    status, content = await self._connections.request("GET", f"{url}/models")
                    if status in _PASSING:
                        return 0
                    models = decoded(status, content, _Models)
                    self._sizes[url] = max((m.max_model_len or 0 for m in models.data), default=0) if models else 0
        return self._sizes[url]

    async def count(self, url: str, request: dict[str, Any]) -> int | None:
        return await self._count(url, request) if await self._size(url) else None

    async def _count(self, url: str, request: dict[str, Any]) -> int | None:
        prompt = request.get("prompt", "")
        if not isinstance(prompt, str):
            return len(prompt)
        body = msgspec.json.encode({key: request[key] for key in _PROMPT_FIELDS if key in request})
        counted = decoded(*await self._connections.post(f"{url.removesuffix('/v1')}/tokenize", body), _Counted)
        return int(counted.count) if counted else None
