"""Owns the tasks that run users' code.

These are plain asyncio tasks. anyio would cancel again at every await, which cuts short the `finally` blocks in which
environments free their sandboxes.
"""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from inflight_common.runtime import clock
from orchestrator.protocol.activity import Owner
from orchestrator.worker.activity import Activity, owner
from orchestrator.worker.envs.interface import DeadlineError

T = TypeVar("T")

_MOST_EXTENSION = 3  # times the timeout


class Tasks:
    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T], whose: Owner | None = None) -> asyncio.Task[T]:
        """By default the task is of whoever starts it."""
        context = contextvars.copy_context()
        if whose:
            context.run(owner.set, whose)
        task = asyncio.create_task(work, context=context)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def within(
        self, timeout_s: float, key: str, work: Coroutine[Any, Any, T], whose: Owner | None = None
    ) -> asyncio.Future[T]:
        """Ends at the deadline even if `work` ignores being cancelled. Time that others block the loop is free."""
        return _Deadline(self.start(work, whose), timeout_s, key, self._activity, whose or owner.get()).outcome

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def wind_down(self, timeout_s: float) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=timeout_s)


class _Deadline(Generic[T]):
    """Callbacks, since a second task for each of a rollout's three waits would be a tenth of its cost."""

    def __init__(
        self, task: asyncio.Task[T], timeout_s: float, key: str, activity: Activity, whose: Owner | None
    ) -> None:
        self._task, self._timeout_s, self._key = task, timeout_s, key
        self._activity, self._whose, self._started = activity, whose, clock.now()
        self._timer = task.get_loop().call_later(timeout_s, self._check)
        self.outcome: asyncio.Future[T] = task.get_loop().create_future()
        task.add_done_callback(self._pass_on)
        self.outcome.add_done_callback(self._stop)

    def _check(self) -> None:
        stalled_s = self._activity.stalled_by_others_s(self._started, self._whose)
        allowed_s = self._timeout_s + min(stalled_s, _MOST_EXTENSION * self._timeout_s)
        if (left_s := self._started + allowed_s - clock.now()) > 0:
            self._timer = self._task.get_loop().call_later(left_s, self._check)
        elif not (self._task.done() or self.outcome.done()):
            late = DeadlineError(f"it outlasted {self._key} = {self._timeout_s:g}", _waiting_at(self._task))
            self.outcome.set_exception(late)

    def _pass_on(self, task: asyncio.Task[T]) -> None:
        error = RuntimeError("the environment cancelled its own task") if task.cancelled() else task.exception()
        if self.outcome.done():
            return
        if error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(task.result())

    def _stop(self, _: object) -> None:
        self._timer.cancel()
        self._task.cancel()


def _waiting_at(task: asyncio.Task[Any]) -> str:
    """A suspended task's own stack has only its outermost frame."""
    lines = ["It was waiting at (most recent call last):"]
    waiting: object = task.get_coro()
    while frame := getattr(waiting, "cr_frame", None):
        lines.append(f'  File "{frame.f_code.co_filename}", line {frame.f_lineno}, in {frame.f_code.co_name}')
        waiting = getattr(waiting, "cr_await", None)
    return "\n".join(lines)
