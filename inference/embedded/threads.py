"""How many threads the engine computes with.

Threads meet after every operation, so one that shares its core holds up all the others. The engine therefore takes the
cores that other processes leave idle, and never fewer than half.
"""

import time
from contextlib import suppress
from typing import NamedTuple

import psutil

_WINDOW_S = 0.25  # the system counts in hundredths of a second


class Reading(NamedTuple):
    """Three clocks, in seconds."""

    wall_s: float
    own_s: float  # of this process's threads together
    idle_s: float  # of the cores that it may use together


def threads_for(cores: int, before: Reading, after: Reading) -> int:
    free = (after.own_s + after.idle_s - before.own_s - before.idle_s) / (after.wall_s - before.wall_s)
    return min(max(round(free), cores // 2, 1), cores)


class FreeCores:
    def __init__(self, most: int) -> None:
        process = psutil.Process()
        self._allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
        self._most = most
        self._threads = max(most // 2, 1)
        self._reading = self._read()

    def threads(self) -> int:
        if time.monotonic() - self._reading.wall_s > _WINDOW_S:
            with suppress(OSError):  # a burst of connections may leave no file to open for a moment
                before, self._reading = self._reading, self._read()
                self._threads = threads_for(self._most, before, self._reading)
        return self._threads

    def _read(self) -> Reading:
        idle_s = sum(
            times.idle + getattr(times, "iowait", 0)
            for core, times in enumerate(psutil.cpu_times(percpu=True))
            if self._allowed is None or core in self._allowed
        )
        return Reading(time.monotonic(), time.process_time(), idle_s)
