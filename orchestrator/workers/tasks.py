"""Owns the tasks that run users' code.

These are plain asyncio tasks. anyio would cancel again at every await, which cuts short the `finally` blocks in which
environments free their sandboxes.
"""

import asyncio
import contextvars
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from orchestrator.envs.interface import DeadlineError
from orchestrator.workers.activity import Activity, Owner, owner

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

    async def within(self, timeout_s: float, key: str, work: Coroutine[Any, Any, T]) -> T:
        """Returns at the deadline even if `work` ignores being cancelled. Time that others block the loop is free."""
        task, started, left_s = self.start(work), time.monotonic(), timeout_s
        try:
            while left_s > 0 and not task.done():
                await asyncio.wait([task], timeout=left_s)
                if not task.done():
                    extension_s = min(self._activity.stalled_by_others_s(started), _MOST_EXTENSION * timeout_s)
                    left_s = started + timeout_s + extension_s - time.monotonic()
            if not task.done():
                raise DeadlineError(f"it outlasted {key} = {timeout_s:g}", _waiting_at(task))
        finally:
            task.cancel()
        if task.cancelled():
            raise RuntimeError("the environment cancelled its own task")
        return task.result()

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def wind_down(self, timeout_s: float) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=timeout_s)


def _waiting_at(task: asyncio.Task[Any]) -> str:
    """A suspended task's own stack has only its outermost frame."""
    lines = ["It was waiting at (most recent call last):"]
    waiting: object = task.get_coro()
    while frame := getattr(waiting, "cr_frame", None):
        lines.append(f'  File "{frame.f_code.co_filename}", line {frame.f_lineno}, in {frame.f_code.co_name}')
        waiting = getattr(waiting, "cr_await", None)
    return "\n".join(lines)
