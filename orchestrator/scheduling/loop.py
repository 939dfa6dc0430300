"""Runs a command's event loop."""

import asyncio
from collections.abc import Awaitable, Callable

import anyio

from inflight_common.runtime.event_loop import EventLoop
from inflight_common.runtime.stopping import stop
from inflight_common.runtime.vitals import vitals

_BEAT_S = 0.25


def run_interruptibly(work: Callable[[], Awaitable[None]]) -> None:
    """A signal cancels `work`, which cleans up after itself, and then raises `KeyboardInterrupt` here."""

    async def until_signal() -> bool:
        loop, finished, tasks = asyncio.get_running_loop(), False, anyio.create_task_group()
        with stop.deferred(lambda: loop.call_soon_threadsafe(tasks.cancel_scope.cancel)):
            async with tasks:
                tasks.start_soon(_beat)
                await work()
                finished = True
                tasks.cancel_scope.cancel()
        return finished

    if not anyio.run(until_signal, backend_options={"loop_factory": EventLoop}):
        raise KeyboardInterrupt


async def _beat() -> None:
    while True:
        vitals.beat()
        await anyio.sleep(_BEAT_S)
