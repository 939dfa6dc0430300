"""One completion in the making."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from inference.embedded.engine.sampling import Distribution, TokenLogprobs
from inference.embedded.model.experts import ExpertCache
from inference.embedded.model.lora import Adapter
from inflight_models.sight import Sight


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """What a request asks of each of its sequences."""

    max_tokens: int
    distribution: Distribution = field(default_factory=Distribution)
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    keep_stop_text: bool = False
    skip_special_tokens: bool = True
    top_logprobs: int = 0
    prompt_logprobs: int | None = None  # how many alternatives to give for each prompt token; None scores none
    salt: str | None = None
    adapter: Adapter | None = None
    stream: bool = False
    priority: int = 0  # the lowest leaves the queue first


class SequenceOutput(NamedTuple):
    """How much of a sequence is final. Other threads read no further than this."""

    tokens: int = 0
    text: str = ""
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"


@dataclass(eq=False)
class Sequence:
    """Only the engine's thread changes a sequence, but for `cancelled`."""

    prompt: list[int]
    settings: SamplingParams
    tokenizer: Tokenizer
    notify: Callable[[], object]  # called on the engine's thread, when there is progress to report
    seed: int | None = None
    cancelled: bool = False
    sight: Sight | None = None
    expert_cache: ExpertCache | None = None

    def __post_init__(self) -> None:
        self.ids = list(self.prompt)
        self.keys: list[int] = self.sight.keys(np.array(self.prompt)).tolist() if self.sight else list(self.prompt)
        self.experts: Any = None  # once it has finished, those of each token that the model read
        self.sampled: list[TokenLogprobs] = []
        self.versions: list[str] = []  # the weights' label at each sampled token
        self.prompt_scores: list[TokenLogprobs] = []  # of `prompt[1:]`
        self.progress = SequenceOutput()
        self.stop_reason: int | str | None = None
        self.error = ""
        self.random = random.Random(None if self.seed is None else self.seed % 2**64)
        self.slots = np.empty(len(self.prompt) + self.settings.max_tokens, np.int64)
        self.cached = 0  # `ids[:cached]` have their keys and values in `slots[:cached]`
        self._text = ""
        # Some tokenizers drop a text's leading space, unless they have seen a whole token before it.
        context = [] if self.tokenizer.decode(self.prompt[-1:]).endswith("\ufffd") else self.prompt[-1:]
        self._decoder = DecodeStream(context, self.settings.skip_special_tokens)

    @property
    def finished(self) -> bool:
        return self.progress.finish_reason is not None

    @property
    def scores_prompt(self) -> bool:
        return self.settings.prompt_logprobs is not None and not self.sampled

    @property
    def distribution(self) -> Distribution:
        settings = self.settings
        too_early = len(self.sampled) < settings.min_tokens
        return settings.distribution._replace(banned=settings.stop_ids) if too_early else settings.distribution

    def append(self, token: TokenLogprobs, version: str) -> None:
        settings = self.settings
        self.ids.append(token.id)
        self.keys.append(token.id)
        self.sampled.append(token)
        self.versions.append(version)
        searched = len(self._text)
        if token.id not in settings.stop_ids or settings.keep_stop_text:
            self._text += self._decode(token.id)
        if token.id in settings.stop_ids:
            self.stop_reason = token.id
        elif len(self.sampled) > settings.min_tokens:
            self._cut_at_stop_string(searched)

        if self.stop_reason is not None:
            self.finish("stop")
        elif len(self.sampled) == settings.max_tokens:
            self.finish("length")
        elif settings.stream:
            held_back = max(map(len, settings.stop_strings), default=1) - 1  # may yet become a stop string
            self.progress = SequenceOutput(len(self.sampled), self._text[: max(len(self._text) - held_back, 0)])
            self.notify()

    def finish(self, reason: str, error: str = "") -> None:
        self.error = error
        if self.expert_cache:  # before its slots go to others
            self.experts = self.expert_cache.read(self.slots[: self.cached])
        self.progress = SequenceOutput(len(self.sampled), self._text, reason)
        self.notify()

    def _decode(self, token_id: int) -> str:
        try:
            return self._decoder.step(self.tokenizer, token_id) or ""
        except Exception:  # tokenizers raises the bare class when invalid UTF-8 changes text it has already given
            self._decoder = DecodeStream([], self.settings.skip_special_tokens)
            return self._decoder.step(self.tokenizer, token_id) or ""

    def _cut_at_stop_string(self, searched: int) -> None:
        starts = (
            (self._text.find(stop, max(searched - len(stop) + 1, 0)), stop) for stop in self.settings.stop_strings
        )
        if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            end, start, self.stop_reason = min(found)
            self._text = self._text[: end if self.settings.keep_stop_text else start]
