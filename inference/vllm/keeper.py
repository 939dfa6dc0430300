"""Leads the process group that vLLM runs in, and ends it when its own input closes.

The launcher holds the other end of that pipe, so it closes however the launcher ends, even by SIGKILL.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress

import psutil

_CLEANUP_S = 10.0


def keep(scratch: str) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.read()
    try:
        deadline = time.monotonic() + _CLEANUP_S
        for tracker in _kill_all_but_trackers():
            with suppress(psutil.Error):
                while tracker.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.02)
        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def _kill_all_but_trackers() -> list[psutil.Process]:
    """Python's resource trackers free vLLM's shared memory, hundreds of megabytes, once the others are dead."""
    trackers = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid == os.getpid() or os.getpgid(process.pid) != os.getpid():
                continue
            if "multiprocessing.resource_tracker" in " ".join(process.cmdline()):
                trackers.append(process)
            else:
                process.kill()
    return trackers


if __name__ == "__main__":
    keep(sys.argv[1])
