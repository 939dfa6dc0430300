"""From messages and text to token ids, giving the chat template what vLLM gives it."""

import asyncio
import inspect
from functools import lru_cache
from pathlib import Path

import msgspec
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from contracts.config.model import ModelConfig
from inference.embedded.api.protocol import ApiError, ChatRequest
from inflight_common.chat import chat_renderer, template_message
from inflight_common.errors import ConfigError

_LONG_TEXT = 20_000  # characters; encoding more would hold up every other request
_RECENT_TEXTS = 64  # a group's rollouts send the same prompt


class Prompter:
    def __init__(self, model: ModelConfig) -> None:
        try:
            self.pretrained = AutoTokenizer.from_pretrained(model.name, trust_remote_code=False)
            self.tokenizer: Tokenizer = self.pretrained.backend_tokenizer
        except Exception as error:  # transformers and the hub's client raise many unrelated types
            raise ConfigError(f"can't load a fast tokenizer (tokenizer.json) from {model.name}: {error}") from None
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        if model.chat_template:
            self.pretrained.chat_template = Path(model.chat_template).read_text(encoding="utf-8")
        self._apply_template = chat_renderer(self.pretrained)
        self.max_seq_len = model.max_seq_len
        self._max_characters = model.max_seq_len * max(map(len, self.tokenizer.get_vocab()))
        self._encode_short = lru_cache(_RECENT_TEXTS)(self._encode)
        self._reserved = inspect.signature(self.pretrained.apply_chat_template).parameters.keys() - {"documents"}

    def render(self, request: ChatRequest) -> str:
        if not self.pretrained.chat_template:
            raise ApiError("This model has no chat template. Set model.chat_template to a Jinja file.")
        if reserved := sorted(request.chat_template_kwargs.keys() & self._reserved):
            raise ApiError(f"`{reserved[0]}` can't be set in chat_template_kwargs.", param="chat_template_kwargs")
        try:
            return self._apply_template(
                [template_message(message) for message in request.messages],
                tools=msgspec.to_builtins(request.tools) or None,
                add_generation_prompt=request.add_generation_prompt,
                continue_final_message=request.continue_final_message,
                **request.chat_template_kwargs,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ApiError(f"The chat template failed on these messages: {error}", param="messages") from None

    async def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self._max_characters:
            raise self.overlong(f"{len(text)} characters", "input_text")

        if len(text) > _LONG_TEXT:
            return await asyncio.to_thread(self._encode, text, add_special_tokens)
        return self._encode_short(text, add_special_tokens).copy()

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            ids: list[int] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        except TypeError:
            raise ApiError("The prompt is not valid Unicode: it holds half of a surrogate pair.") from None
        return ids

    def overlong(self, size: str, param: str) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {self.max_seq_len} tokens, and the prompt contains {size}, "
            "which leaves no room for a reply. Shorten it, or raise model.max_seq_len.",
            param=param,
        )
