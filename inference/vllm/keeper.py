"""Leads the process group that vLLM runs in, and ends it when its own input closes.

The launcher holds the other end of that pipe, so it closes however the launcher ends, even by SIGKILL.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress

import psutil

_CLEANUP_S = 1.0


def keep(scratch: str) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.read()
    try:
        psutil.wait_procs(_kill_all_but_trackers(), _CLEANUP_S)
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
