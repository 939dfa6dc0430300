"""The policy handle of one rollout: makes its calls, and records each as the server saw it."""

import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import anyio
import msgspec

from contracts.records import Call, Message, pack_floats, pack_ids
from orchestrator.envs.interface import Endpoint, LimitError, Reply, TurnLimitError
from orchestrator.workers.calls.replies import Usage
from orchestrator.workers.calls.routing import CallError, Itinerary, Served, Servers
from orchestrator.workers.messages import Load, Run

if TYPE_CHECKING:
    from orchestrator.envs.agents.gateway import Gateway

_ENDED = "the rollout has ended"


@cache
def _gateway() -> "Gateway":
    from orchestrator.envs.agents.gateway import Gateway  # most workers never need a web server

    return Gateway()


class RecordingPolicy:
    def __init__(self, servers: Servers, settings: Load, job: Run, needs_ids: bool) -> None:
        self.model = settings.model
        self.sampling = settings.eval_sampling if job.evaluation else settings.sampling
        self.max_turns = settings.max_turns
        self.group_id, self.index, self.group_size = job.group_id, job.index, job.group_size
        self.evaluation, self.version = job.evaluation, job.min_version
        self.itinerary = Itinerary(job, job.server)
        self.calls: list[Call] = []  # with whole prompts; in an evaluation, usually with no tokens
        self.usage = Usage()
        self.generation_s = 0.0
        # Kept, because an environment may catch what a call raises and carry on as if nothing had happened.
        self.error: Exception | None = None
        self.limit: LimitError | None = None
        self._servers = servers
        self._with_ids = needs_ids or not job.evaluation
        self._max_seq_len = settings.max_seq_len
        self._transcript = _Transcript()
        self._endpoint: Endpoint | None = None
        self._running: set[anyio.CancelScope] = set()
        self._busy_since = 0.0
        self._closed = False

    @property
    def transcript(self) -> list[Message]:
        return self._transcript.messages()

    @property
    def cut_short(self) -> bool:
        return self.limit is not None

    async def chat(
        self, messages: Sequence[Message], *, tools: Sequence[Mapping[str, Any]] = (), stop: Sequence[str] = ()
    ) -> Reply:
        messages = msgspec.to_builtins(messages, enc_hook=_dumped)  # a copy too: the caller will go on changing them
        request = {
            "messages": messages,
            "tools": [_plain_tool(tool) for tool in tools] or None,
            "chat_template_kwargs": self.sampling.chat_template_kwargs or None,
            "max_completion_tokens": self.sampling.max_tokens and min(self.sampling.max_tokens, self._max_seq_len),
            "logprobs": self._with_ids or None,
        }
        reply = await self._call("/chat/completions", request, stop)
        self._transcript.add(messages, reply.message)
        return reply

    async def complete(self, prompt: str | Sequence[int], *, stop: Sequence[str] = ()) -> Reply:
        request = {
            "prompt": prompt,
            "add_special_tokens": False,  # text that comes from a chat template has them already
            # Left out, this route's limit would be 16.
            "max_tokens": min(self.sampling.max_tokens or self._max_seq_len, self._max_seq_len),
            "logprobs": 0 if self._with_ids else None,
        }
        reply = await self._call("/completions", request, stop)
        text = prompt if isinstance(prompt, str) else f"({len(prompt)} token ids)"
        self._transcript.add([{"role": "user", "content": text}], reply.message)
        return reply

    async def endpoint(self) -> Endpoint:
        if self._closed:
            raise CallError(_ENDED)
        self._endpoint = self._endpoint or await _gateway().admit(self)
        return self._endpoint

    def close(self) -> None:
        """From here on nothing more is recorded: the key dies, and calls that still run are stopped."""
        self._closed = True
        if self._endpoint:
            _gateway().revoke(self._endpoint)
        for scope in self._running:
            scope.cancel()

    async def _call(self, path: str, request: dict[str, Any], stop: Sequence[str]) -> Reply:
        request = {key: value for key, value in (request | self._sampling_fields(stop)).items() if value is not None}
        if not self._running:
            self._busy_since = time.monotonic()
        with anyio.CancelScope() as scope:
            self._running.add(scope)
            try:
                if self.max_turns and len(self.calls) + len(self._running) > self.max_turns:
                    raise TurnLimitError(f"the rollout has made its max_turns = {self.max_turns} calls")
                if not self._closed:
                    served = await self._servers.call(path, request, self.itinerary)
                    if not self._closed:
                        return self._record(served)
            except LimitError as error:
                self.limit = error
                raise
            except Exception as error:
                self.error = error
                raise
            finally:
                self._running.discard(scope)
                if not self._running:  # parallel calls wait at the same time
                    self.generation_s += time.monotonic() - self._busy_since
        raise CallError(_ENDED)

    def _sampling_fields(self, stop: Sequence[str]) -> dict[str, Any]:
        sampling = self.sampling
        fields = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "stop": [*sampling.stop, *([stop] if isinstance(stop, str) else stop)] or None,
            "return_token_ids": self._with_ids or None,
        }
        if not self.evaluation:
            # Spelled out, or a server that the user started would fill them in from the model's generation config.
            fields |= {
                "top_k": 0,
                "min_p": 0.0,
                "repetition_penalty": 1.0,
                "presence_penalty": 0,
                "frequency_penalty": 0,
            }
        return fields

    def _record(self, served: Served) -> Reply:
        completion = served.completion
        choice = completion.choices[0]
        prompt_ids, ids = completion.prompt_token_ids or choice.prompt_token_ids or [], choice.token_ids or []
        logprobs = choice.logprobs.values() if choice.logprobs else []
        if self._with_ids and not (prompt_ids and ids and len(ids) == len(logprobs)):
            raise CallError(
                f"{self.itinerary.server} gave {len(prompt_ids)} prompt ids, {len(ids)} sampled ids and "
                f"{len(logprobs)} log-probabilities. Training needs a server with vLLM's return_token_ids."
            )
        usage = completion.usage or Usage(len(prompt_ids), len(ids))
        finish_reason = choice.finish_reason or "stop"
        self.usage.prompt_tokens += usage.prompt_tokens
        self.usage.completion_tokens += usage.completion_tokens
        self.calls.append(
            Call(
                rollout=self.index,
                prompt_tail=pack_ids(prompt_ids),
                completion_ids=pack_ids(ids),
                logprobs=pack_floats(logprobs),
                temperature=self.sampling.temperature,
                version=served.version,
                end_version=served.end_version,
                finish_reason=finish_reason,
            )
        )
        said = choice.message or {"role": "assistant", "content": choice.text}
        # Chat templates test for keys such as `tool_calls`, and fail on finding them null.
        message = {key: value for key, value in said.items() if value not in (None, []) or key == "content"}
        return Reply(message, finish_reason, usage.prompt_tokens, usage.completion_tokens, prompt_ids, ids, logprobs)


def _plain_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Only what describes it. Given `strict`, vLLM samples under a grammar, which the trainer knows nothing of."""
    function = tool.get("function", tool)
    described = {key: function[key] for key in ("name", "description", "parameters") if function.get(key) is not None}
    return {"type": "function", "function": described}


def _dumped(value: Any) -> Any:
    """Of a message that the `openai` client made."""
    if not hasattr(value, "model_dump"):
        raise TypeError(f"a message holds a {type(value).__name__}, which is not JSON")
    return value.model_dump(exclude_none=True)


class _Transcript:
    """What the calls said, for reading and for rewards. Training uses their ids instead.

    A call that extends a conversation takes its place. Any other, parallel or rewritten, starts the next.
    """

    def __init__(self) -> None:
        self._conversations: list[list[Message]] = []

    def add(self, prompt: Sequence[Message], reply: Message) -> None:
        self._conversations = [each for each in self._conversations if not _extends(prompt, each)]
        self._conversations.append([*prompt, dict(reply)])

    def messages(self) -> list[Message]:
        return [message for conversation in self._conversations for message in conversation]


def _extends(prompt: Sequence[Message], conversation: list[Message]) -> bool:
    """Clients add and drop fields as they send a reply back, so only roles and texts are compared."""
    return len(prompt) >= len(conversation) and all(
        first.get("role") == second.get("role") and (first.get("content") or "") == (second.get("content") or "")
        for first, second in zip(prompt, conversation, strict=False)
    )
