"""Runs a command's event loop."""

import signal
from collections.abc import Awaitable, Callable

import anyio


def run_interruptibly(work: Callable[[], Awaitable[None]]) -> None:
    """A signal cancels `work`, which cleans up after itself, and then raises `KeyboardInterrupt` here."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup

    async def until_signal() -> bool:
        async def watch() -> None:
            await anext(signals)
            tasks.cancel_scope.cancel()

        finished = False
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *hang_up) as signals:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(watch)
                await work()
                finished = True
                tasks.cancel_scope.cancel()
        return finished

    if not anyio.run(until_signal, backend_options={"use_uvloop": True}):
        raise KeyboardInterrupt
