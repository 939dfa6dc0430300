"""The clock of every deadline. It stands still while this process does, as on a laptop that sleeps or a stopped job.

`time.monotonic` runs on through a SIGSTOP, a paused container and the sleep of a virtual machine's host, and would then
end every wait at once. So a thread looks at it several times a second, and a long gap between two looks is left out.
"""

import os
import threading
import time
from typing import NamedTuple

_TICK_S = 0.25
_LONGEST_GAP_S = 1.0


class _Look(NamedTuple):
    at: float
    cpu_s: float
    asleep_s: float  # so far


# Replaced as a whole, so it needs no lock, which a signal handler could not take.
_last: _Look | None = None


def now() -> float:
    """Seconds since some instant, without those in which this process could not run."""
    global _last
    last, at = _last or _start(), time.monotonic()  # in this order, since a sleep may come between the two
    if (gap_s := at - last.at) >= _TICK_S / 2:
        cpu_s = time.process_time()
        # Native code that holds the interpreter's lock leaves a gap too, but it computes meanwhile.
        lost_s = max(0.0, gap_s - max(_TICK_S, cpu_s - last.cpu_s)) if gap_s > _LONGEST_GAP_S else 0.0
        last = _last = _Look(at, cpu_s, last.asleep_s + lost_s)
    return at - last.asleep_s


def sleep(seconds: float) -> None:
    end = now() + seconds
    while (left_s := end - now()) > 0:
        time.sleep(left_s)


def _start() -> _Look:
    global _last
    _last = _Look(time.monotonic(), time.process_time(), 0.0)
    threading.Thread(target=_tick, name="clock", daemon=True).start()
    return _last


def _tick() -> None:
    while True:
        time.sleep(_TICK_S)
        now()


def _forget() -> None:
    global _last
    _last = None


os.register_at_fork(after_in_child=_forget)  # the thread stays behind
