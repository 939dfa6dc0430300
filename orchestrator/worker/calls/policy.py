"""The policy handle of one rollout: makes its calls, and records each as the server saw it."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

import anyio
import msgspec

from contracts.records import Call, Candidates, Message, pack_floats, pack_ids
from inflight_common.images import ImageError
from orchestrator.protocol.messages import Load, RunRollout
from orchestrator.protocol.replies import Completion, Logprobs, Usage
from orchestrator.worker.calls.candidates import candidate_fields, read_candidates
from orchestrator.worker.calls.conversations import Chats
from orchestrator.worker.calls.experts import read_experts
from orchestrator.worker.calls.images import Images
from orchestrator.worker.calls.other_endpoint import OtherEndpoint
from orchestrator.worker.calls.rendering import NEUTRAL_SAMPLING
from orchestrator.worker.calls.routing import CallError, Failover, Served
from orchestrator.worker.calls.splitting import closed_by_stop, split_reply
from orchestrator.worker.calls.transcript import Transcript
from orchestrator.worker.envs.interface import Endpoint, LimitError, Reply, TurnLimitError
from orchestrator.worker.envs.notices import warn_once
from orchestrator.worker.envs.thinking import Parts, split_thinking

if TYPE_CHECKING:
    from orchestrator.worker.envs.agents.gateway import Gateway

_ENDED = "the rollout has ended"
_OPTIONS = ("tools", "chat_template_kwargs")  # what a prompt is made from, beside its messages


@cache
def _gateway() -> "Gateway":
    from orchestrator.worker.envs.agents.gateway import Gateway  # most workers never need a web server

    gateway = Gateway()
    gateway.start()
    return gateway


class Caller(Protocol):
    async def call(self, path: str, request: dict[str, Any], failover: Failover) -> Served: ...

    async def count(self, request: dict[str, Any], failover: Failover) -> int | None: ...


class RecordingPolicy:
    def __init__(
        self,
        caller: Caller,
        settings: Load,
        job: RunRollout,
        needs_ids: bool,
        rollout: "RecordingPolicy | None" = None,
        name: str | None = "",
    ) -> None:
        """A role's handle has that of its `rollout`, which hears of its replies and errors."""
        self.model = settings.model
        self.sampling = settings.eval_sampling if job.evaluation else settings.sampling
        self.max_turns = settings.max_turns
        self.group_id, self.index, self.group_size = job.group_id, job.index, job.group_size
        self.evaluation, self.step, self.version = job.evaluation, job.step, job.min_version
        self.failover: Failover = rollout.failover if rollout else Failover(job, job.server)
        self.calls: list[Call] = []  # with whole prompts; in an evaluation, usually with no tokens
        self.chats = Chats()
        self.images = Images()
        self.last_reply: Reply | None = None
        self.usage = Usage()
        self.generation_s = 0.0
        # Kept, because an environment may catch what a call raises and carry on as if nothing had happened.
        self.error: Exception | None = None
        self.limit: LimitError | None = None
        self._caller, self._settings, self._needs_ids = caller, settings, needs_ids
        self._parent = rollout
        self._name = name  # None if it is not trained
        self._roles: dict[str, RecordingPolicy] = {}
        self._for_gradient = name is not None and not job.evaluation
        self._with_ids = self._for_gradient or (name is not None and needs_ids)
        self._likeliest = settings.likeliest_tokens
        self._with_experts = settings.routed_experts and self._for_gradient
        self._max_seq_len = settings.max_seq_len
        self._transcript = Transcript()
        self._endpoint: Endpoint | None = None
        self._admission = ExitStack()
        self._running: set[anyio.CancelScope] = set()
        self._busy_since = 0.0
        self._closed = False

    @property
    def transcript(self) -> list[Message]:
        trained = (each for each in (self, *self._roles.values()) if each._name is not None)
        return [message for each in trained for message in each.own_transcript]

    @property
    def own_transcript(self) -> list[Message]:
        return self._transcript.messages()

    @property
    def players(self) -> dict[str, "RecordingPolicy"]:
        return {each._name: each for each in (self, *self._roles.values()) if each._name is not None and each.calls}

    @property
    def _rollout(self) -> "RecordingPolicy":
        return self._parent or self  # not kept, since a cycle would hold every call's tokens until a collection

    @property
    def cut_short(self) -> bool:
        return self.limit is not None

    async def chat(
        self, messages: Sequence[Message], *, tools: Sequence[Mapping[str, Any]] = (), stop: Sequence[str] = ()
    ) -> Reply:
        messages = msgspec.to_builtins(messages, enc_hook=_dumped)  # a copy too: the caller will go on changing them
        turns, prefill = self._transcript.split_prefill(messages)
        request = {
            "messages": [*turns, {"role": "assistant", "content": prefill}] if prefill else turns,
            **({"continue_final_message": True, "add_generation_prompt": False} if prefill else {}),
            "tools": [_plain_tool(tool) for tool in tools] or None,
            "chat_template_kwargs": self.sampling.chat_template_kwargs or None,
            "max_completion_tokens": self.sampling.max_tokens and min(self.sampling.max_tokens, self._max_seq_len),
            "logprobs": self._with_ids or None,
        }
        stop = [stop] if isinstance(stop, str) else stop
        completion = await self._call("/chat/completions", request, stop)
        choice = completion.choices[0]
        begun = max(prefill, completion.opened_thinking, key=len)  # both are ends of the prompt
        message, parts = split_reply(
            choice, begun, has_tools=bool(tools), callers_stops=stop, separate=self.sampling.separate_reasoning
        )
        if parts.unfinished:
            warn_once(
                "a reply ended inside its thinking. Such a reply has no content, and is graded as empty. "
                "If many do, raise sampling.max_tokens."
            )
        reply = self._reply(completion, message, parts, stop, prefill)
        self._transcript.add(
            turns, reply, ended=reply.finish_reason == "stop" and not isinstance(choice.stop_reason, str)
        )
        if prefill:
            self.chats.note_continuation()
        else:
            self.chats.add(turns, message, {key: request[key] for key in _OPTIONS if request[key]})
        return reply

    async def complete(self, prompt: str | Sequence[int], *, stop: Sequence[str] = ()) -> Reply:
        request = {
            "prompt": prompt,
            "add_special_tokens": False,  # text that comes from a chat template has them already
            # Left out, this route's limit would be 16.
            "max_tokens": min(self.sampling.max_tokens or self._max_seq_len, self._max_seq_len),
            "logprobs": 0 if self._with_ids else None,
        }
        stop = [stop] if isinstance(stop, str) else stop
        completion = await self._call("/completions", request, stop)
        choice, begun = completion.choices[0], completion.opened_thinking
        closing = closed_by_stop(begun + choice.text, choice)
        parts = split_thinking(begun + choice.text + closing, choice.finish_reason == "length")
        message = {"role": "assistant", "content": choice.text + ("" if closing in stop else closing)}
        reply = self._reply(completion, message, parts, stop)
        text = prompt if isinstance(prompt, str) else f"({len(prompt)} token ids)"
        self._transcript.add([{"role": "user", "content": text}], reply)
        self.chats.note_continuation()
        return reply

    async def endpoint(self) -> Endpoint:
        if self._closed:
            raise CallError(_ENDED)
        self._endpoint = self._endpoint or self._admission.enter_context(_gateway().endpoint(self))
        return self._endpoint

    async def count_tokens(self, messages: Sequence[Message], *, tools: Sequence[Mapping[str, Any]] = ()) -> int | None:
        request = {
            "messages": (await Images().prepare(list(messages)))[0],
            "tools": [_plain_tool(tool) for tool in tools],
            "chat_template_kwargs": self.sampling.chat_template_kwargs,
        }
        return await self._caller.count({key: value for key, value in request.items() if value}, self.failover)

    def role(
        self, name: str, *, trained: bool = True, url: str | None = None, model: str | None = None, api_key: str = ""
    ) -> "RecordingPolicy":
        if not (isinstance(name, str) and name.partition("#")[0]):
            raise ValueError(f'a role needs a name, such as "solver", and not {name!r}')
        if bool(url) != bool(model):
            raise ValueError(f"give the role {name} both a url and a model, or neither")
        rollout = self._rollout
        if rollout._closed:
            raise CallError(_ENDED)
        if name not in rollout._roles:
            caller = OtherEndpoint(url, model, api_key) if url and model else rollout._caller
            job, stored_as = self.failover.job, name if trained and not url else None
            rollout._roles[name] = RecordingPolicy(caller, self._settings, job, self._needs_ids, rollout, stored_as)
        return rollout._roles[name]

    def rename(self, name: str | None) -> None:
        self._name = name

    def close(self) -> None:
        """From here on nothing more is recorded: the key dies, and calls that still run are stopped."""
        self._closed = True
        self._admission.close()
        for scope in self._running:
            scope.cancel()
        for role in self._roles.values():
            role.close()
            role._parent = None

    async def _call(self, path: str, request: dict[str, Any], stop: Sequence[str]) -> Completion:
        fields = request | self._sampling_fields(stop, chat="messages" in request)
        request = {key: value for key, value in fields.items() if value is not None}
        if not self._running:
            self._busy_since = time.monotonic()
        with anyio.CancelScope() as scope:
            self._running.add(scope)
            try:
                if self.max_turns and len(self.calls) + len(self._running) > self.max_turns:
                    raise TurnLimitError(f"the rollout has made its max_turns = {self.max_turns} calls")
                images = await self._prepare_images(request)
                if not self._closed:
                    served = await self._caller.call(path, request, self.failover)
                    if not self._closed:
                        return self._record(served, images)
            except LimitError as error:
                self.limit = self._rollout.limit = error
                raise
            except Exception as error:
                self.error = self._rollout.error = error
                raise
            finally:
                self._running.discard(scope)
                if not self._running:  # parallel calls wait at the same time
                    self.generation_s += time.monotonic() - self._busy_since
        raise CallError(_ENDED)

    async def _prepare_images(self, request: dict[str, Any]) -> list[str]:
        """Changes the request. Returns the digests of its images."""
        if "messages" not in request:
            return []
        try:
            request["messages"], digests = await self.images.prepare(request["messages"])
        except ImageError as error:
            raise CallError(f"{error}.") from None
        return digests

    def _sampling_fields(self, stop: Sequence[str], chat: bool) -> dict[str, Any]:
        sampling = self.sampling
        fields = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "stop": [*sampling.stop, *stop] or None,
            "return_token_ids": self._with_ids or None,
        }
        if not self._for_gradient:
            return fields
        narrowed = {"top_k": sampling.top_k or 0} | candidate_fields(sampling, self._likeliest, chat=chat)
        return fields | NEUTRAL_SAMPLING | narrowed

    def _tokens(self, completion: Completion) -> tuple[list[int], list[int], list[float]]:
        """The prompt's ids, the sampled ids and their log-probabilities."""
        choice = completion.choices[0]
        if not self._with_ids:
            return [], [], []
        prompt_ids = completion.prompt_token_ids or choice.prompt_token_ids or []
        return prompt_ids, choice.token_ids or [], choice.logprobs.values() if choice.logprobs else []

    def _record(self, served: Served, images: list[str]) -> Completion:
        completion = served.completion
        prompt_ids, ids, logprobs = self._tokens(completion)
        if self._with_ids and not (prompt_ids and ids and len(ids) == len(logprobs)):
            raise CallError(
                f"{self.failover.server} gave {len(prompt_ids)} prompt ids, {len(ids)} sampled ids and "
                f"{len(logprobs)} log-probabilities. Training needs a server with vLLM's return_token_ids."
            )
        routed = completion.choices[0].routed_experts
        experts = read_experts(routed, len(prompt_ids) + len(ids) - 1) if self._with_experts else None
        usage = completion.usage = completion.usage or Usage(len(prompt_ids), len(ids))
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
                finish_reason=completion.choices[0].finish_reason or "stop",
                candidates=self._candidates(ids, completion.choices[0].logprobs),
                images=images,
                experts=experts,
            )
        )
        return completion

    def _candidates(self, ids: list[int], logprobs: Logprobs | None) -> Candidates | None:
        if not self._for_gradient or not logprobs or not (self.sampling.top_k or self._likeliest):
            return None
        return read_candidates(ids, logprobs, self.sampling, self._likeliest)

    def _reply(
        self, completion: Completion, message: Message, parts: Parts, stop: Sequence[str], prefill: str = ""
    ) -> Reply:
        choice, usage = completion.choices[0], completion.usage
        assert usage is not None
        finish_reason = choice.finish_reason or "stop"
        if finish_reason in ("stop", "tool_calls"):  # the server may have taken a draft for a call, or missed a call
            finish_reason = "tool_calls" if "tool_calls" in message else "stop"
        self.last_reply = Reply(
            message,
            finish_reason,
            usage.prompt_tokens,
            usage.completion_tokens,
            *self._tokens(completion),
            parts=parts,
            prefill=prefill,
            dropped_stop=str(choice.stop_reason) if choice.stop_reason in stop else "",
        )
        if self._name is not None:  # or rewards would grade a judge's reply
            self._rollout.last_reply = self.last_reply
        return self.last_reply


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
