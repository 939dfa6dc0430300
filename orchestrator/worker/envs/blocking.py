"""Calls users' synchronous functions on threads, so that a slow one blocks no other rollout.

A function that sets a signal handler, as graders do to time themselves out, only works on the main thread. It is
noticed at its first try, even if it would have swallowed the error, and runs on the main thread from then on.
"""

import asyncio
import contextvars
import ctypes
import inspect
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from inflight_common.runtime import clock
from orchestrator.protocol.activity import MAX_THREADS

_INTERRUPT_AFTER_S = 1.0  # a call that is about to end by itself is left to

_this_thread = threading.local()
_enabled = False


class _NeedsMainThread(BaseException):
    pass


class Interrupted(BaseException):
    """Raised inside a synchronous call that nobody waits for any more."""


@dataclass(eq=False, slots=True)
class _Call:
    thread: int | None = None  # while the user's function runs
    interrupted: bool = False


class Threads(ThreadPoolExecutor):
    """Also a worker's default executor, so that what users give to `asyncio.to_thread` is watched alike."""

    def __init__(self) -> None:
        super().__init__(MAX_THREADS, thread_name_prefix="user-code")
        self.around_call: Callable[[], AbstractContextManager[None]] = nullcontext
        self._abandoned: dict[_Call, float] = {}  # since when

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call = _Call()

        def run() -> Any:
            with self.around_call():
                try:
                    call.thread = threading.get_ident()
                    return fn(*args, **kwargs)
                except (StopIteration, SystemExit) as error:  # neither can cross into the event loop
                    raise RuntimeError(f"the environment raised {error!r}") from error
                finally:
                    call.thread = None

        def abandon() -> bool:
            if not (cancelled := Future.cancel(future)) and not future.done():
                self._abandoned[call] = clock.now()
            return cancelled

        future = super().submit(contextvars.copy_context().run, run)
        setattr(future, "cancel", abandon)  # noqa: B010  # how asyncio says that the waiting task was cancelled
        return future

    def interrupt_abandoned(self) -> float:
        """Stops the Python code of calls that nobody waits for. Returns for how long the oldest has run on.

        A call that is stuck in native code ends only with the process.
        """
        now = clock.now()
        self._abandoned = {call: since for call, since in self._abandoned.items() if call.thread}
        for call, since in self._abandoned.items():
            if now - since > _INTERRUPT_AFTER_S and not call.interrupted and (thread := call.thread):
                call.interrupted = True
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Interrupted))
        return now - min(self._abandoned.values(), default=now)


threads = Threads()


def use_threads() -> None:
    """Call once in a worker, before users' code is imported. Until then, `Awaited` runs functions where it is."""
    global _enabled
    _enabled = True
    set_handler = signal.signal

    def noticing(number: int, handler: Any) -> Any:
        if getattr(_this_thread, "wants_signals", None) is not None:
            _this_thread.wants_signals = True
            raise _NeedsMainThread
        return set_handler(number, handler)

    setattr(signal, "signal", noticing)  # noqa: B010


def is_async(function: Callable[..., Any]) -> bool:
    """If not, it may still return an awaitable."""
    return any(inspect.iscoroutinefunction(each) for each in (function, type(function).__call__))


async def off_the_loop(function: Callable[..., Any], /, *args: Any) -> Any:
    """Call a function that may wait for the event loop, as a synchronous rollout does in each of its calls."""
    return await _resolved(function(*args) if is_async(function) else await _on_thread(function, *args))


class Awaited:
    """Any callable of a user's, sync or async, as an async one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._async = is_async(function)
        self._main_thread: asyncio.Lock | None = None

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._async or not _enabled:
            return await _resolved(self._function(*args, **kwargs))
        if self._main_thread is None:
            try:
                return await _resolved(await _on_thread(self._watched, args, kwargs))
            except _NeedsMainThread:
                self._main_thread = self._main_thread or asyncio.Lock()
        async with self._main_thread:
            await asyncio.sleep(0)  # one to a turn of the loop, so that other rollouts get theirs in between
            result = self._function(*args, **kwargs)
        return await _resolved(result)

    def _watched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _this_thread.wants_signals = False
        try:
            return self._function(*args, **kwargs)
        finally:
            wanted, _this_thread.wants_signals = _this_thread.wants_signals, None
            if wanted:
                raise _NeedsMainThread


async def _on_thread(function: Callable[..., Any], *args: Any) -> Any:
    return await asyncio.wrap_future(threads.submit(function, *args))


async def _resolved(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result
