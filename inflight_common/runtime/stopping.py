"""What SIGTERM and Ctrl-C do: the first asks for a stop, and a second Ctrl-C or the end of the grace period forces it.

A process may always end at once, since the run folder bears a kill at any instant.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

from inflight_common.errors import ExitCode
from inflight_common.runtime import clock
from inflight_common.runtime.vitals import vitals

_ASK_EVERY_S = 1.0


def stop_signals() -> list[int]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


class Grace:
    """A grace period. It starts anew whenever `progress` gives another value, so a large save has time to finish."""

    def __init__(self, seconds: float, progress: Callable[[], object] = lambda: None) -> None:
        self.ends_at = clock.now() + seconds
        self._closed = threading.Event()
        # On a thread of its own, since a file system that hangs must not prolong it.
        threading.Thread(target=self._renew, args=[seconds, progress], name="grace", daemon=True).start()

    @property
    def left_s(self) -> float:
        return max(0.0, self.ends_at - clock.now())

    def close(self) -> None:
        self._closed.set()

    def _renew(self, seconds: float, progress: Callable[[], object]) -> None:
        reached = progress()
        while not self._closed.wait(min(_ASK_EVERY_S, seconds / 4)) and self.left_s:
            if reached != (reached := progress()):
                self.ends_at = clock.now() + seconds


class Stop:
    def __init__(self) -> None:
        self.grace_s: float | None = None  # None: the command's own cleaning up is not timed
        self.progress: Callable[[], object] = lambda: None  # see `Grace`
        self.requested = False
        self.code = ExitCode.INTERRUPTED
        self._interrupts = 0
        self._action: Callable[[], object] | None = None

    def listen(self) -> None:
        """From now on the first signal raises `KeyboardInterrupt`, unless it is `deferred`."""
        for number in stop_signals():
            signal.signal(number, self._on_signal)
        shown = sys.unraisablehook

        def on_swallowed(event: Any) -> None:  # raised in a finaliser, it would only be printed
            if event.exc_type is KeyboardInterrupt:
                self._exit()
            shown(event)

        sys.unraisablehook = on_swallowed

    @contextmanager
    def deferred(self, action: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Within the block a signal only sets `requested` and calls `action`, between any two lines of code."""
        before, self._action = self._action, action
        try:
            yield
        finally:
            self._action = before

    def finish(self) -> None:
        """From any thread: stop, because the work is done."""
        self.code = ExitCode.FINISHED
        os.kill(os.getpid(), signal.SIGTERM)

    def exit_within_grace(self, code: int) -> None:
        """A thread that is stuck must not keep the process, or its lock on the run folder."""
        if self.grace_s is not None:
            threading.Thread(target=self._give_up, args=[self.grace_s, code], name="give up", daemon=True).start()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            self._exit()
        if self.requested:  # Slurm and the supervisor may each send one
            return
        self.requested, vitals.state = True, "stopping"
        self.exit_within_grace(self.code)
        if self._action:
            self._action()
        elif _is_importing(frame):  # many libraries catch every exception as they are imported
            self._exit()
        else:
            raise KeyboardInterrupt

    def _give_up(self, grace_s: float, code: int) -> None:
        grace = Grace(grace_s, self.progress)
        while left_s := grace.left_s:
            clock.sleep(left_s)
        with suppress(OSError):
            os.write(2, f"did not end within cluster.stop_timeout_s, {grace_s:g} s, so exiting now.\n".encode())
        os._exit(code)

    def _exit(self) -> NoReturn:
        os._exit(self.code)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


stop = Stop()
