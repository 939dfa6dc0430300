"""Servers that someone else would run."""

import os
import socket
from contextlib import contextmanager

from inflight_common.runtime.waiting import Wait
from orchestrator.worker.envs.agents.harness import tied_process


@contextmanager
def listening(argv, port, cwd=None, **variables):
    def answers():
        assert process.poll() is None, f"{argv} ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tied_process(argv, cwd=cwd, env={**os.environ, "PYTHONDONTWRITEBYTECODE": "", **variables}) as process:
        Wait(f"{argv} to listen", 200, "").block_until(answers, 0.1)
        yield process
