"""The engine's loop. It owns the model and the scheduler; other threads hand it work to do between two steps."""

import math
import queue
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import torch
from loguru import logger

from inference.embedded.engine.sampling import Distribution, Draw, sample, score
from inference.embedded.engine.scheduler import ForwardPass, TokenScheduler
from inference.embedded.engine.sequence import Sequence
from inference.embedded.model.runner import Runner

T = TypeVar("T")

_IDLE_POLL_S = 0.2  # a signal that another thread receives doesn't interrupt this one's wait
_MAX_GAP_S = 0.01
_MAX_GAPS = 10


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.scheduler = TokenScheduler(runner.cache_tokens, runner.step_tokens, runner.states, runner.sees_ahead)
        self.version = "default"
        self.paused = False
        self.computed_tokens = 0
        self.sampled_tokens = 0
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()  # the routes bound what they put
        self._gap_s = 0.0

    def submit(self, sequences: list[Sequence]) -> None:
        """From any thread."""
        self._inbox.put(lambda: self.scheduler.waiting.extend(sequences))

    def between_steps(self, action: Callable[[], T]) -> Future[T]:
        """From any thread: have the engine's thread do something."""
        future: Future[T] = Future()

        def act() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except Exception as error:
                    future.set_exception(error)

        self._inbox.put(act)
        return future

    @property
    def busy(self) -> bool:
        return not self.paused and bool(self.scheduler.running or self.scheduler.waiting)

    @torch.inference_mode()
    def turn(self) -> None:
        """Take in what has arrived, waiting a little if there is nothing to do, then run one step."""
        if not self.busy:
            self._await_arrivals()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        self.scheduler.retire()
        if not self.busy:
            return
        started = time.monotonic()
        step = self.scheduler.plan()
        try:
            if step.ids:
                self._run(step)
        except torch.OutOfMemoryError:
            logger.error("the GPU ran out of memory in a step of {} tokens", len(step.ids))
            for sequence in self.scheduler.running:
                sequence.finish("error", "The GPU ran out of memory. Lower inference.kv_cache_gib.")
            self.scheduler.cache.forget()
        self.scheduler.retire()
        self._gap_s = min((time.monotonic() - started) / 10, _MAX_GAP_S)

    def weights_changed(self) -> None:
        self.scheduler.forget_cache(recompute=False)
        self.runner.forget_images()

    def abort_all(self) -> None:
        for sequence in (*self.scheduler.running, *self.scheduler.waiting):
            sequence.cancelled = True
        self.scheduler.retire()

    def _await_arrivals(self) -> None:
        """A group's requests come one by one. A step is dear, so wait for a gap that is short beside it."""
        with suppress(queue.Empty):
            self._inbox.get(timeout=_IDLE_POLL_S)()
            deadline = time.monotonic() + _MAX_GAPS * self._gap_s
            while time.monotonic() < deadline:
                self._inbox.get(timeout=self._gap_s)()

    def _run(self, step: ForwardPass) -> None:
        scored_rows = [row for _, span in step.scoring for row in span.rows]
        rows = list(dict.fromkeys(scored_rows + [row for _, row in step.sampling]))
        index_of = {row: index for index, row in enumerate(rows)}
        logits = self.runner.forward(step.ids, step.spans, rows, step.adapter)
        self.computed_tokens += len(step.ids)
        self.sampled_tokens += len(step.sampling)

        for sequence, span in step.scoring:
            if following := sequence.prompt[span.start + 1 : len(span.path) + 1]:
                own = logits[index_of[span.first_row] :][: len(following)]
                sequence.prompt_scores[span.start :] = score(own, following, sequence.settings.prompt_logprobs or 0)

        alike: dict[Distribution, dict[Sequence, Draw]] = defaultdict(dict)
        for sequence, row in step.sampling:
            draw = Draw(index_of[row], sequence.random.random(), sequence.settings.top_logprobs)
            alike[sequence.distribution][sequence] = draw
        for distribution, draws in alike.items():
            for sequence, token in zip(draws, sample(logits, distribution, list(draws.values())), strict=True):
                if math.isfinite(token.logprob):
                    sequence.append(token, self.version)
                else:
                    sequence.finish("error", "The model's logits are not finite: its weights diverged or overflow.")
