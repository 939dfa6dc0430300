"""The policy handle of one rollout: makes its calls, and records each as the server saw it."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from contracts.records import Call, Message, pack_floats, pack_ids
from orchestrator.envs.interface import PromptTooLongError, Reply
from orchestrator.workers.messages import Load, Run
from orchestrator.workers.replies import Usage
from orchestrator.workers.servers import CallError, Itinerary, Served, Servers


class RecordingPolicy:
    def __init__(self, servers: Servers, settings: Load, job: Run) -> None:
        self._servers = servers
        self._job = job
        self._max_seq_len = settings.max_seq_len
        self._sampling = settings.eval_sampling if job.evaluation else settings.sampling
        self.itinerary = Itinerary(job, job.server)
        self.calls: list[Call] = []  # with whole prompts; in an evaluation, with no tokens
        self.usage = Usage()
        self.generation_s = 0.0
        # Kept, because an environment may catch what `chat` raises and carry on as if nothing had happened.
        self.error: Exception | None = None
        self.overflow: PromptTooLongError | None = None

    async def chat(
        self, messages: Sequence[Message], *, tools: Sequence[Mapping[str, Any]] = (), stop: Sequence[str] = ()
    ) -> Reply:
        request = {
            "messages": messages,
            "tools": tools or None,
            "chat_template_kwargs": self._sampling.chat_template_kwargs or None,
            **self._sampling_fields(stop),
        }
        if not self._job.evaluation:
            request |= {"logprobs": True, "return_token_ids": True}
        started = time.monotonic()
        try:
            given = {key: value for key, value in request.items() if value is not None}
            return self._record(await self._servers.call("/chat/completions", given, self.itinerary))
        except PromptTooLongError as error:
            self.overflow = error
            raise
        except Exception as error:
            self.error = error
            raise
        finally:
            self.generation_s += time.monotonic() - started

    def _sampling_fields(self, stop: Sequence[str]) -> dict[str, Any]:
        sampling = self._sampling
        fields = {
            "max_completion_tokens": sampling.max_tokens and min(sampling.max_tokens, self._max_seq_len),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "stop": [*sampling.stop, *stop] or None,
        }
        if not self._job.evaluation:
            # Spelled out, or a server that the user started would fill them in from the model's generation config.
            fields |= {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
        return fields

    def _record(self, served: Served) -> Reply:
        completion = served.completion
        choice = completion.choices[0]
        prompt_ids, ids = completion.prompt_token_ids or [], choice.token_ids or []
        logprobs = choice.logprobs.values() if choice.logprobs else []
        if not self._job.evaluation and not (prompt_ids and ids and len(ids) == len(logprobs)):
            raise CallError(
                f"{self.itinerary.server} gave {len(prompt_ids)} prompt ids, {len(ids)} sampled ids and "
                f"{len(logprobs)} log-probabilities. Training needs a server with vLLM's return_token_ids."
            )
        if len(prompt_ids) >= self._max_seq_len:  # a server that the user started may allow more
            raise PromptTooLongError(f"The prompt has {len(prompt_ids)} tokens.")
        usage = completion.usage or Usage(len(prompt_ids), len(ids))
        finish_reason = choice.finish_reason or "stop"
        self.usage.prompt_tokens += usage.prompt_tokens
        self.usage.completion_tokens += usage.completion_tokens
        self.calls.append(
            Call(
                rollout=self._job.index,
                prompt_tail=pack_ids(prompt_ids),
                completion_ids=pack_ids(ids),
                logprobs=pack_floats(logprobs),
                temperature=self._sampling.temperature,
                version=served.version,
                end_version=served.end_version,
                finish_reason=finish_reason,
            )
        )
        return Reply(
            choice.message, finish_reason, usage.prompt_tokens, usage.completion_tokens, prompt_ids, ids, logprobs
        )
