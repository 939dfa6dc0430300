"""What the routes share, and the way from the HTTP thread to the engine's and back."""

import asyncio
import random
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from contracts.config import Config
from inference.embedded.api.images import ImageReader
from inference.embedded.api.prompts import Prompter
from inference.embedded.api.protocol import ApiError
from inference.embedded.engine.loop import Engine
from inference.embedded.engine.sequence import Sequence
from inference.embedded.model.lora import Adapter
from inference.seed import server_seed
from inflight_common.errors import ConfigError
from inflight_common.runtime import clock
from inflight_common.runtime.scratch import scratch_folder
from inflight_common.runtime.vitals import vitals

T = TypeVar("T")

MAX_SEQUENCES = 8192
_MAX_COMMANDS = 64
_BEAT_S = 0.2
_CLOSING = "The server is shutting down."


class Job:
    """The sequences of one request."""

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []
        self.interruption: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()

    @property
    def finished(self) -> bool:
        return all(sequence.finished for sequence in self.sequences)

    def notify(self) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._changed.set)

    def interrupt(self, cause: Exception) -> None:
        self.interruption = cause
        self.notify()

    async def change(self) -> None:
        """Wait for progress. The client sets the deadline: it hangs up."""
        await self._changed.wait()
        self._changed.clear()
        if self.interruption:
            raise self.interruption


class Service:
    def __init__(self, engine: Engine, prompter: Prompter, config: Config) -> None:
        self.engine = engine
        self.prompter = prompter
        self.images = ImageReader(config, engine.runner, self.command)
        self.model_name = config.model.name
        self.seeds = random.Random(server_seed(config))  # for requests that bring none
        self.adapters: dict[str, Adapter] = {}
        self.refusal: str | None = None  # why no new request is taken
        self.jobs: set[Job] = set()
        self._sequences = 0
        self._commands = 0
        self._in_command = False  # the engine is inside a command
        self._health_timeout_s = config.inference.health_timeout_s
        self._command_timeout_s = config.inference.reload_timeout_s
        self._ping: Future[None] | None = None
        self._pinged_at = 0.0
        self._until_closed = ExitStack()
        eos = engine.runner.model.generation_config.eos_token_id
        eos_ids = [prompter.pretrained.eos_token_id, *(eos if isinstance(eos, list) else [eos])]
        self.eos_ids = frozenset(id for id in eos_ids if id is not None and id < engine.runner.vocabulary_size)

    @cached_property
    def scratch(self) -> Path:
        """For weights that are rebuilt from patches."""
        return self._until_closed.enter_context(scratch_folder())

    def adapter_for(self, model: str | None) -> Adapter | None:
        if model and model != self.model_name and model not in self.adapters:
            raise ApiError(f"The model `{model}` does not exist. This server has `{self.model_name}`.", 404, "model")
        return self.adapters.get(model or "")

    def check_engine(self) -> None:
        """Refuses once the engine's thread has left a ping unanswered for too long: HTTP alone proves nothing.

        It doesn't wait for the answer, which would cost a step. A command, such as a reload, has its client's deadline.
        """
        self._ping_engine()
        if (silent_s := clock.now() - self._pinged_at) > self._health_timeout_s and not self._in_command:
            message = f"The engine has been in one step for {silent_s:.0f} s, beyond inference.health_timeout_s."
            raise ApiError(message, 503)

    def _ping_engine(self) -> None:
        if self._ping is None or self._ping.done():
            self._ping, self._pinged_at = self.engine.between_steps(lambda: None), clock.now()

    @contextmanager
    def running(self, job: Job, receive: Receive) -> Iterator[None]:
        """Run a job until the block is left. If its client hangs up, `job.change` raises."""
        if self.refusal:
            raise ApiError(self.refusal, 503)
        if self._sequences + len(job.sequences) > MAX_SEQUENCES:
            raise ApiError(f"The server is full: it holds up to {MAX_SEQUENCES} sequences. Try again later.", 503)
        self._sequences += len(job.sequences)
        self.jobs.add(job)
        hang_up = asyncio.ensure_future(receive())  # the body has been read, so nothing else can arrive
        hang_up.add_done_callback(lambda _: job.interrupt(ClientDisconnect()))
        self.engine.submit(job.sequences)
        self._ping_engine()
        try:
            yield
        finally:
            hang_up.cancel()
            self.jobs.remove(job)
            self._sequences -= len(job.sequences)
            for sequence in job.sequences:
                sequence.cancelled = True

    async def command(self, action: Callable[[], T]) -> T:
        """Have the engine do something between two steps."""
        if self.refusal == _CLOSING:
            raise ApiError(_CLOSING, 503)
        if self._commands >= _MAX_COMMANDS:
            raise ApiError(f"{_MAX_COMMANDS} commands are waiting already. Try again later.", 503)

        def run() -> T:
            self._in_command = True
            try:
                return action()
            finally:
                self._pinged_at, self._in_command = clock.now(), False

        self._commands += 1
        try:
            done = asyncio.wrap_future(self.engine.between_steps(run))
            deadline = clock.now() + self._command_timeout_s
            while not done.done():
                await asyncio.wait([done], timeout=_BEAT_S)
                if self._in_command and clock.now() < deadline:
                    vitals.beat()  # the engine's loop can't, and a reload may take longer than a heartbeat is awaited
            return done.result()
        except ConfigError as error:
            raise ApiError(str(error)) from None
        finally:
            self._commands -= 1

    def close(self) -> None:
        """From any thread, once the engine has stopped."""
        self.refusal = _CLOSING
        for job in self.jobs.copy():
            job.interrupt(ApiError(self.refusal, 503))
        self._until_closed.close()
