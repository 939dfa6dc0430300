"""An event loop whose timers go by `clock`: ours, and those of the libraries that environments use."""

from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

import uvloop

from inflight_common.runtime import clock

_EARLY_S = 0.002  # libuv counts in whole milliseconds


class EventLoop(uvloop.Loop):
    def time(self) -> float:
        return clock.now()

    def call_later(  # type: ignore[override]  # uvloop's and asyncio's signatures disagree
        self, delay: float, callback: Callable[..., object], *args: Any, context: Any = None
    ) -> Any:
        """uvloop's `call_at` comes here too."""
        return _Timer(self, delay, partial(callback, *args), context)


class _Timer:
    """libuv's timer, set again if it rings before its time by our clock."""

    __slots__ = ("_action", "_context", "_handle", "_loop", "_when")

    def __init__(self, loop: uvloop.Loop, delay: float, action: Callable[[], object], context: Context | None) -> None:
        self._loop, self._when, self._action, self._context = loop, clock.now() + delay, action, context
        self._set(delay)

    def cancel(self) -> None:
        self._handle.cancel()

    def cancelled(self) -> bool:
        return self._handle.cancelled()

    def when(self) -> float:
        return self._when

    def _set(self, delay: float) -> None:
        self._handle = uvloop.Loop.call_later(self._loop, delay, self._ring, context=self._context)

    def _ring(self) -> None:
        if (left_s := self._when - clock.now()) > _EARLY_S:
            self._set(left_s)
        else:
            self._action()
