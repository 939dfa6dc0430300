"""The parts of a server's reply that either side reads. The rest, most of its bytes, is skipped without being built."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

IMPOSSIBLE = -9999.0  # the log-probability of a token that could not be sampled, since JSON has no infinity


class Alternative(Struct, gc=False):
    token: str
    logprob: float


class TokenLogprob(Struct, gc=False, omit_defaults=True):
    logprob: float
    top_logprobs: tuple[Alternative, ...] | None = None


class Logprobs(Struct):
    content: list[TokenLogprob] | None = None  # from the chat route
    token_logprobs: list[float] | None = None  # from the completions route, as is the next
    top_logprobs: list[dict[str, float] | None] | None = None

    def values(self) -> list[float]:
        return self.token_logprobs or [token.logprob for token in self.content or []]

    def compact(self) -> None:
        """Plain numbers are quicker to read and to keep than an object for each token."""
        if self.content and not self.content[0].top_logprobs:
            self.token_logprobs, self.content = self.values(), None

    def alternatives(self) -> list[dict[str, float]]:
        """For each sampled token, the top log-probabilities by their token's spelling."""
        if self.content:
            return [{each.token: each.logprob for each in token.top_logprobs or ()} for token in self.content]
        return [each or {} for each in self.top_logprobs or []]


class VersionSpan(Struct):
    version: str


class Choice(Struct):
    message: dict[str, Any] = {}
    text: str = ""  # from the completions route; on the other, `Rendering` fetches it where it is needed
    finish_reason: str | None = None
    stop_reason: int | str | None = None  # a stop string, or a stop token other than the tokenizer's own
    prompt_token_ids: list[int] | None = None  # from the completions route
    token_ids: list[int] | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[dict[str, TokenLogprob] | None] | None = None
    weight_versions: list[VersionSpan] | None = None
    routed_experts: str | None = None

    @property
    def reasoning(self) -> str:
        """What the server itself has told apart."""
        return str(self.message.get("reasoning") or self.message.get("reasoning_content") or "")

    def logprobs_of_prompt(self, ids: list[int]) -> list[float]:
        """Of `ids[1:]`, where `ids` was the prompt and `prompt_logprobs` were asked for."""
        pairs = zip(ids[1:], (self.prompt_logprobs or [])[1:], strict=True)
        return [(by_id or {})[str(token)].logprob for token, by_id in pairs]


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Completion(Struct):
    choices: Annotated[list[Choice], Meta(min_length=1)]
    prompt_token_ids: list[int] | None = None
    prompt_text: str | None = None
    usage: Usage | None = None
    opened_thinking: str = ""  # set by `Rendering`: the end of the prompt, if it leaves thinking open


def decoded(status: int, content: bytes, kind: type) -> Any:
    """None if the server refused, or answered with something else."""
    try:
        return msgspec.json.decode(content, type=kind) if status == 200 else None
    except msgspec.DecodeError:
        return None


def error_message(content: bytes) -> str:
    try:
        return str(msgspec.json.decode(content)["error"]["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return content[:500].decode(errors="replace")
