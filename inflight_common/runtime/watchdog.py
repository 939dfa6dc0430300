"""Tells a frozen process from a busy one."""

from collections.abc import Callable
from contextlib import suppress

import psutil

from inflight_common.runtime import clock

_STOPPED_SHARE = 0.1  # a library may hold up every thread for minutes, but a stopped process is beyond doubt
_LONGEST_LOOK_S = 2.0


class Watchdog:
    """Follows another process's heartbeat, which has to be looked at about once a second or more often."""

    def __init__(self, timeout_s: float, is_stopped: Callable[[], bool]) -> None:
        self.silent_s = 0.0
        self._timeout_s, self._is_stopped = timeout_s, is_stopped
        self._beat: object = None
        self._looked = clock.now()

    def look(self, beat: object) -> None:
        now = clock.now()
        # While we were too busy to look, its beats may not have been read either.
        self.silent_s = self.silent_s + min(now - self._looked, _LONGEST_LOOK_S) if beat == self._beat else 0.0
        self._beat, self._looked = beat, now

    @property
    def doubtful(self) -> bool:
        return self.silent_s > self._timeout_s * _STOPPED_SHARE

    @property
    def stopped(self) -> bool:
        return self.doubtful and self._is_stopped()

    @property
    def frozen(self) -> bool:
        return self.silent_s > self._timeout_s or self.stopped

    @property
    def verdict(self) -> str:
        return f"froze: it gave no heartbeat for {self.silent_s:.0f} s (see cluster.heartbeat_timeout_s)"


def is_stopped(pid: int, descendants: bool = False) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        family = [process, *(process.children(recursive=True) if descendants else [])]
        return any(each.status() == psutil.STATUS_STOPPED for each in family)
    return False
