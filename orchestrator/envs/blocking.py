"""Calls users' synchronous functions on threads, so that a slow one blocks no other rollout.

A function that sets a signal handler, as graders do to time themselves out, only works on the main thread. It is
noticed at its first try, even if it would have swallowed the error, and runs on the main thread from then on.
"""

import asyncio
import contextvars
import inspect
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

MAX_THREADS = 1024

_threads = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="user-code")
_abandoned: list[Future[Any]] = []
_this_thread = threading.local()
_enabled = False


class _NeedsMainThread(BaseException):
    pass


def use_threads() -> None:
    """Call once in a worker, before users' code is imported. Until then, functions run where they are called."""
    global _enabled
    _enabled = True
    set_handler = signal.signal

    def noticing(number: int, handler: Any) -> Any:
        if hasattr(_this_thread, "wants_signals"):
            _this_thread.wants_signals = True
            raise _NeedsMainThread
        return set_handler(number, handler)

    setattr(signal, "signal", noticing)  # noqa: B010


def has_stuck_thread() -> bool:
    """Whether a call that nobody waits for any more is still running. Only ending the process stops it."""
    _abandoned[:] = [call for call in _abandoned if not call.done()]
    return bool(_abandoned)


class Awaited:
    """Any callable of a user's, sync or async, as an async one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._on_loop = any(inspect.iscoroutinefunction(each) for each in (function, type(function).__call__))

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _enabled and not self._on_loop:
            call = _threads.submit(contextvars.copy_context().run, self._watched, args, kwargs)
            try:
                return await _resolved(await asyncio.wrap_future(call))
            except _NeedsMainThread:
                self._on_loop = True
            except asyncio.CancelledError:
                has_stuck_thread()  # forgets those that have ended
                _abandoned.append(call)
                raise
        return await _resolved(self._function(*args, **kwargs))

    def _watched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _this_thread.wants_signals = False
        try:
            return self._function(*args, **kwargs)
        except (StopIteration, SystemExit) as error:  # neither can cross into the event loop
            raise RuntimeError(f"{self._function!r} raised {error!r}") from error
        finally:
            if _this_thread.wants_signals:
                raise _NeedsMainThread


async def _resolved(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result
