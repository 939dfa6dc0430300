"""Notes whose code is running, so that a crash or a blocked loop has a culprit, and the other rollouts go free."""

import asyncio
import itertools
import mmap
import threading
from collections import deque
from collections.abc import Coroutine, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from inflight_common.runtime import clock
from orchestrator.protocol.activity import SLOT, Owner

_STALL_S = 0.25
_Stalls = deque[tuple[float, float, Owner]]  # start, length and culprit

owner: ContextVar[Owner | None] = ContextVar("owner", default=None)


class Activity:
    def __init__(self, board: mmap.mmap | bytearray) -> None:
        self._board = board
        self._slots = itertools.count(1)
        self._thread = threading.local()
        self._stalls: _Stalls = deque(maxlen=4096)

    def watch(self, loop: asyncio.AbstractEventLoop) -> None:
        def create_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
            context = options.get("context")
            whose = owner.get() if context is None else context.get(owner)
            return asyncio.Task(
                _Stepped(work, whose, self._board, self._stalls) if whose else work, loop=loop, **options
            )

        loop.set_task_factory(create_task)

    @contextmanager
    def on_thread(self) -> Iterator[None]:
        if not hasattr(self._thread, "offset"):
            self._thread.offset = SLOT.size * next(self._slots)
        if whose := owner.get():
            SLOT.pack_into(self._board, self._thread.offset, True, *whose)
        try:
            yield
        finally:
            self._board[self._thread.offset] = False

    def stalled_by_others_s(self, since: float, waiting: Owner | None) -> float:
        """For how long other rollouts have blocked the loop."""
        return sum(length_s for start, length_s, whose in self._stalls if start >= since and whose != waiting)


class _Stepped(Coroutine[Any, Any, Any]):
    def __init__(
        self, work: Coroutine[Any, Any, Any], whose: Owner, board: mmap.mmap | bytearray, stalls: _Stalls
    ) -> None:
        self._work, self._whose, self._board, self._stalls = work, whose, board, stalls

    def send(self, value: Any, error: tuple[Any, ...] = ()) -> Any:
        SLOT.pack_into(self._board, 0, True, *self._whose)
        started = clock.now()
        try:
            return self._work.throw(*error) if error else self._work.send(value)
        except SystemExit as exiting:  # it would end the loop, and every other rollout
            raise RuntimeError(f"the environment raised {exiting!r}") from exiting
        finally:
            self._board[0] = False
            if (length_s := clock.now() - started) > _STALL_S:
                self._stalls.append((started, length_s, self._whose))

    def throw(self, *error: Any) -> Any:
        return self.send(None, error)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._work.__await__()

    def __getattr__(self, name: str) -> Any:  # asyncio and anyio look at a coroutine's frame and state
        return getattr(self._work, name)
