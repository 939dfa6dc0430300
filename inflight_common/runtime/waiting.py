"""Waits with a deadline and a named cause."""

import time
from collections.abc import Callable

import anyio
from loguru import logger

from inflight_common.errors import RunError
from inflight_common.runtime import clock
from inflight_common.runtime.vitals import vitals
from inflight_common.runtime.wakeup import Wakeup

_FIRST_NOTICE_S = 60.0
_ASK_EVERY_S = 1.0
POLL_S = 0.02


class Wait:
    """One wait. `check` says now and then that it goes on, and raises once it has lasted too long.

    With `progress`, it starts anew whenever that gives another value than the last one. None is no news.
    """

    def __init__(
        self, what: str, deadline_s: float, advice: str, progress: Callable[[], object] = lambda: None
    ) -> None:
        self.what = what
        self._deadline_s = deadline_s
        self._advice = advice
        self._started = clock.now()
        self._notice_s = _FIRST_NOTICE_S
        self._progress, self._asked = progress, self._started
        self._reached: object = None

    def check(self) -> None:
        if (now := clock.now()) - self._asked >= _ASK_EVERY_S:
            self._asked = now
            if (reached := self._progress()) not in (None, self._reached):
                self._started = self._started if self._reached is None else now
                self._reached = reached
        waited_s = clock.now() - self._started
        vitals.note_wait(self.what, self._started)
        if waited_s > self._deadline_s:
            raise RunError(f"gave up after {waited_s:.0f} s of waiting for {self.what}. {self._advice}")
        if waited_s > self._notice_s:
            logger.info("waited {:.0f} s so far for {}", waited_s, self.what)
            self._notice_s *= 2

    def block_until(self, done: Callable[[], object], poll_s: float = POLL_S) -> None:
        while not done():
            self.check()
            time.sleep(poll_s)
        vitals.end_wait(self.what)

    async def until(self, done: Callable[[], object], poll_s: float = POLL_S, woken_by: Wakeup | None = None) -> None:
        while not done():
            self.check()
            if woken_by:
                with anyio.move_on_after(poll_s):
                    await woken_by.wait()
            else:
                await anyio.sleep(poll_s)
        vitals.end_wait(self.what)
