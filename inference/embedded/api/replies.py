"""Sequences as replies, whole or in chunks, in vLLM's shapes."""

import base64
import io
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from inference.embedded.api.protocol import ApiError, ChatRequest, CompletionRequest, Generation
from inference.embedded.api.service import Service
from inference.embedded.engine.sampling import TokenLogprobs
from inference.embedded.engine.sequence import Sequence, SequenceOutput
from inflight_common.tool_calls import certain_content, split_tool_calls

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # JSON has no infinity


class ReplyBuilder(ABC):
    """A whole reply is built as a stream's chunk is: from what has not been sent yet."""

    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, service: Service, request: Generation, sequences: list[Sequence]) -> None:
        self._prompter = service.prompter
        self._request = request
        self._sequences = sequences
        self._sent = [SequenceOutput()] * len(sequences)
        self._head = {
            "id": f"{self.id_prefix}-{random.getrandbits(128):032x}",  # `uuid4` would hand the engine the GIL
            "object": self.chunk_kind if request.stream else self.kind,
            "created": int(time.time()),
            "model": request.model or service.model_name,
        }

    def whole(self) -> Json:
        return {**self._head, "choices": list(self._new_choices()), "usage": self._usage()}

    def opening_chunks(self) -> list[Json]:
        return []

    def new_chunks(self) -> list[Json]:
        return [{**self._head, "choices": [choice]} for choice in self._new_choices()]

    def closing_chunks(self) -> list[Json]:
        options = self._request.stream_options
        return [{**self._head, "choices": [], "usage": self._usage()}] if options and options.include_usage else []

    @abstractmethod
    def _route_fields(self, sequence: Sequence, sent: SequenceOutput, now: SequenceOutput) -> Json: ...

    def _new_choices(self) -> Iterator[Json]:
        for index, sequence in enumerate(self._sequences):
            sent, now = self._sent[index], sequence.progress
            if now.finish_reason == "error":
                raise ApiError(sequence.error, 500)
            if now == sent:
                continue
            self._sent[index] = now
            choice: Json = {"index": index, "finish_reason": now.finish_reason, "stop_reason": None, "logprobs": None}
            if now.finish_reason and sequence.stop_reason != self._prompter.pretrained.eos_token_id:
                choice["stop_reason"] = sequence.stop_reason
            if self._request.return_token_ids:
                choice["token_ids"] = [token.id for token in sequence.sampled[sent.tokens : now.tokens]]
            if now.finish_reason and self._request.return_weight_versions:
                choice["weight_versions"] = _version_spans(sequence.versions)
            if now.finish_reason and sequence.experts is not None and not self._request.stream:
                np.save(saved := io.BytesIO(), sequence.experts)
                choice["routed_experts"] = base64.b64encode(saved.getvalue()).decode()
            yield choice | self._route_fields(sequence, sent, now)

    def _usage(self) -> Json:
        prompt = sum(len(sequence.prompt) for sequence in self._sequences[:: self._request.n])
        completion = sum(len(sequence.sampled) for sequence in self._sequences)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _prompt_fields(self, sequence: Sequence) -> Json:
        fields: Json = {"prompt_token_ids": sequence.prompt} if self._request.return_token_ids else {}
        if self._request.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [None, *map(self._prompt_position, sequence.prompt_scores)]
        return fields

    def _prompt_position(self, token: TokenLogprobs) -> dict[int, Json]:
        ranked = [(token.id, token.logprob, token.rank), *((*top, rank) for rank, top in enumerate(token.top, 1))]
        return {
            id: {"logprob": max(logprob, _IMPOSSIBLE), "rank": rank, "decoded_token": self._spell(id)}
            for id, logprob, rank in ranked
        }

    def _spell(self, token_id: int) -> str:
        if self._request.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        text: str = self._prompter.tokenizer.decode([token_id], skip_special_tokens=False)
        return text


class CompletionBuilder(ReplyBuilder):
    id_prefix = "cmpl"
    kind = chunk_kind = "text_completion"
    _request: CompletionRequest

    def _route_fields(self, sequence: Sequence, sent: SequenceOutput, now: SequenceOutput) -> Json:
        fields: Json = {"text": now.text[len(sent.text) :]}
        if not sent.tokens:
            fields |= self._prompt_fields(sequence)
        if self._request.logprobs is not None:
            tokens = sequence.sampled[sent.tokens : now.tokens]
            texts = [self._spell(token.id) for token in tokens]
            fields["logprobs"] = {
                "tokens": texts,
                "token_logprobs": [token.logprob for token in tokens],
                "text_offset": list(accumulate(map(len, texts), initial=len(sent.text)))[:-1],
                "top_logprobs": [
                    {text: token.logprob} | {self._spell(id): max(logprob, _IMPOSSIBLE) for id, logprob in token.top}
                    for text, token in zip(texts, tokens, strict=True)
                ],
            }
        return fields


class ChatBuilder(ReplyBuilder):
    id_prefix = "chatcmpl"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    _request: ChatRequest

    def __init__(self, service: Service, request: ChatRequest, sequences: list[Sequence], prompt_text: str) -> None:
        super().__init__(service, request, sequences)
        self._prompt_text = {"prompt_text": prompt_text} if request.return_prompt_text else {}

    def whole(self) -> Json:
        return super().whole() | self._prompt_fields(self._sequences[0])

    def opening_chunks(self) -> list[Json]:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [
            {**self._head, "choices": [{"index": index, **choice}], **self._prompt_fields(sequence)}
            for index, sequence in enumerate(self._sequences)
        ]

    def _prompt_fields(self, sequence: Sequence) -> Json:
        return super()._prompt_fields(sequence) | self._prompt_text

    def _route_fields(self, sequence: Sequence, sent: SequenceOutput, now: SequenceOutput) -> Json:
        request = self._request
        before, content = sent.text, now.text
        calls: list[Json] = []
        if request.calls_tools and now.finish_reason:
            before, (content, calls) = certain_content(before), split_tool_calls(content)
        elif request.calls_tools:
            before, content = certain_content(before), certain_content(content)

        message: Json = {"content": content[len(before) :]}
        fields: Json = {}
        if calls:
            calls = calls if request.parallel_tool_calls else calls[:1]
            message["content"] = message["content"] or None
            message["tool_calls"] = [{"index": n, **call} for n, call in enumerate(calls)] if request.stream else calls
            if now.finish_reason == "stop":
                fields["finish_reason"] = "tool_calls"
        if request.logprobs:
            fields["logprobs"] = {
                "content": [
                    {**self._entry(token.id, token.logprob), "top_logprobs": [self._entry(*top) for top in token.top]}
                    for token in sequence.sampled[sent.tokens : now.tokens]
                ]
            }
        return fields | ({"delta": message} if request.stream else {"message": {"role": "assistant", **message}})

    def _entry(self, token_id: int, logprob: float) -> Json:
        text = self._spell(token_id)
        return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(text.encode())}


def _version_spans(versions: list[str]) -> list[Json]:
    spans, start = [], 0
    for version, tokens in groupby(versions):
        end = start + len(list(tokens))
        spans.append({"version": version, "start": start, "end": end})
        start = end
    return spans
