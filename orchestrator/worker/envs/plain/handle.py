"""The `policy` that a user's rollout function gets."""

import asyncio
import copy
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from contracts.records import Message
from orchestrator.worker.envs.agents.harness import run_harness
from orchestrator.worker.envs.interface import Policy


def as_messages(prompt: str | Sequence[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


class Handle:
    """Async code awaits its methods. Sync code, which runs on a thread, gets their results."""

    def __init__(self, policy: Policy) -> None:
        self.model, self.sampling, self.max_turns = policy.model, policy.sampling, policy.max_turns
        self.step, self.evaluation = policy.step, policy.evaluation
        self._parent: Handle | None = None  # that of the whole rollout, if this is a role's
        self.shared = False  # with an agent, which reaches the policy over HTTP
        self._policy = policy
        self._loop = asyncio.get_running_loop()
        self._from_threads: set[Future[Any]] = set()
        self._closed = False

    def chat(
        self, messages: str | Sequence[Message], *, tools: Sequence[Mapping[str, Any]] = (), stop: Sequence[str] = ()
    ) -> Any:
        """A `Reply`: its `message`, `text`, `content`, `reasoning` and `finish_reason`."""
        return self.call(self._policy.chat(as_messages(messages), tools=tools, stop=stop))

    def complete(self, prompt: str | Sequence[int], *, stop: Sequence[str] = ()) -> Any:
        """A `Reply` that continues a text or token ids, with no chat template."""
        return self.call(self._policy.complete(prompt, stop=stop))

    def endpoint(self) -> Any:
        """The `base_url`, `api_key` and `model` for an OpenAI client, and the `anthropic_base_url`."""
        (self._parent or self).shared = True
        return self.call(self._policy.endpoint())

    def run(
        self,
        argv: Sequence[str | Path],
        *,
        cwd: str | Path | None = None,
        env: Mapping[str, str] | None = None,
        input: str = "",
    ) -> Any:
        """The `CompletedProcess` of a command that has the endpoint in its environment variables."""
        (self._parent or self).shared = True
        return self.call(run_harness(self._policy, argv, cwd=cwd, env=env, input=input))

    def role(
        self, name: str, *, trained: bool = True, url: str | None = None, model: str | None = None, api_key: str = ""
    ) -> "Handle":
        """A handle whose calls belong to that role. It is not awaited. With a `url`, that endpoint plays it."""
        handle = copy.copy(self)
        handle._policy = self._policy.role(name, trained=trained, url=url, model=model, api_key=api_key)
        handle._parent = self._parent or self
        return handle

    def call(self, work: Coroutine[Any, Any, Any]) -> Any:
        try:
            here = asyncio.get_running_loop()
        except RuntimeError:
            here = None
        if here is self._loop:
            return work
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._from_threads.add(future)
        future.add_done_callback(self._from_threads.discard)
        if (self._parent or self)._closed:
            future.cancel()
        return asyncio.wrap_future(future) if here else future.result()

    def close(self) -> None:
        """Cancelling the rollout doesn't reach what its threads have started."""
        self._closed = True
        for future in self._from_threads.copy():
            future.cancel()
