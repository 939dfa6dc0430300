"""Servers that someone else would run."""

import socket
from contextlib import contextmanager

from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.waiting import Wait


@contextmanager
def listening(argv, port, cwd=None, **variables):
    def answers():
        assert process.exit is None, f"{argv} ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with ManagedProcess(argv, {"PYTHONDONTWRITEBYTECODE": "", **variables}, grace_s=0, cwd=cwd) as process:
        Wait(f"{argv} to listen", 200, "").block_until(answers, 0.1)
        yield process
