"""`python -m inflight_rl.supervisor.keeper COMMAND...`: runs one part, and leaves none of its descendants behind.

The keeper takes its orders on standard input, which reaches it through `srun` too. A line with a number means "end the
part within that many seconds", and replaces the order before it, unless that was 0. The end of the input means that the
supervisor is gone, killed perhaps.

It exits with 0 after an order. Otherwise it exits with the part's code, or 128 plus the signal that killed the part.
"""

import ctypes
import math
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from inflight_common.runtime import clock
from inflight_common.runtime.process import ORPHAN_GRACE_S, child_environment, signal_on_parents_death

_POLL_S = 0.05
_LEFTOVER_GRACE_S = 2.0  # enough to unlink shared memory and close a sandbox
_KILL_PATIENCE_S = 20.0  # freeing a GPU's memory can take seconds
_PR_SET_CHILD_SUBREAPER = 36


class Keeper:
    def __init__(self, command: list[str]) -> None:
        self._kill_at = math.inf
        self._hearing = [sys.stdin.fileno()]
        self._part = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            env=child_environment(),
            start_new_session=True,
            preexec_fn=lambda: signal_on_parents_death(signal.SIGCONT),
        )

    def run(self) -> int:
        while self._part.poll() is None:
            self._take_orders()
            self._reap_orphans()
            if clock.now() >= self._kill_at:
                self._part.kill()
        self._end_leftovers()
        if self._kill_at < math.inf:
            return 0  # srun would report any other code as an error
        return self._part.returncode if self._part.returncode >= 0 else 128 - self._part.returncode

    def _take_orders(self) -> None:
        if not select.select(self._hearing, [], [], _POLL_S)[0]:
            return
        orders = [float(order) for order in os.read(sys.stdin.fileno(), 4096).split()]
        if self._kill_at == math.inf:
            self._part.terminate()
            self._signal_all(signal.SIGCONT)  # a frozen process would never hear of it
        if orders and all(orders):
            self._kill_at = clock.now() + orders[-1]
        else:
            self._kill_at = min(self._kill_at, clock.now() + min(orders, default=ORPHAN_GRACE_S))
            self._hearing = []

    def _reap_orphans(self) -> None:
        """Collect the adopted processes that have ended, or a long run would fill the process table with them."""
        if sys.platform == "linux":
            with suppress(ChildProcessError):
                while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    if ended.si_pid == self._part.pid:
                        return
                    os.waitpid(ended.si_pid, 0)

    def _end_leftovers(self) -> None:
        kill_at = min(self._kill_at, clock.now() + _LEFTOVER_GRACE_S)
        give_up_at = clock.now() + _KILL_PATIENCE_S
        self._signal_all(signal.SIGTERM)
        while (left := psutil.Process().children(recursive=True)) and clock.now() < give_up_at:
            if clock.now() >= kill_at:
                self._signal_all(signal.SIGKILL)
            time.sleep(_POLL_S)
            self._reap_orphans()
        self._signal_all(signal.SIGKILL)
        if left:
            print(f"these processes outlast SIGKILL: {[process.pid for process in left]}", file=sys.stderr)

    def _signal_all(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._part.pid, number)  # all that can be reached where orphans are not adopted
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.send_signal(number)


def main() -> None:
    signal_on_parents_death(signal.SIGCONT)
    if sys.platform == "linux":
        # Orphans now become our children, whatever session they have moved to.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Schedulers signal every process of a job, and the keeper has to be the last to go.
        signal.signal(number, lambda *_: None)
    sys.exit(Keeper(sys.argv[1:]).run())


if __name__ == "__main__":
    main()
