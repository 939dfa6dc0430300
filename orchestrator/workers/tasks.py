"""Owns the tasks that run users' code.

These are plain asyncio tasks. anyio would cancel again at every await, which cuts short the `finally` blocks in which
environments free their sandboxes.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class DeadlineError(Exception):
    """Not a `TimeoutError`, which users' code may raise for reasons of its own."""


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def within(self, timeout_s: float, work: Coroutine[Any, Any, T]) -> T:
        """Returns at the deadline even if `work` ignores being cancelled."""
        task = self.start(work)
        try:
            done, _ = await asyncio.wait([task], timeout=timeout_s)
        finally:
            task.cancel()
        if not done:
            raise DeadlineError
        if task.cancelled():
            raise RuntimeError("the environment cancelled its own task")
        return task.result()

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def wind_down(self, timeout_s: float) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=timeout_s)
