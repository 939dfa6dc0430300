"""Calls a function in a child process, which may have signals and event loops as it likes."""

import codecs
import os
import pickle
import selectors
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from inflight_common.errors import error_of
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.process import python_command, run_main
from orchestrator.worker.envs.handed_over import FOLDER_VARIABLE

_POLL_S = 0.1
_CALL, _RESULT = "call.pickle", "result.pickle"  # in the scratch folder, which is private

T = TypeVar("T")


def run_in_child(call: Callable[[], T], scratch: Path, stop: threading.Event, grace_s: float) -> T:
    """Ctrl-C and `stop` end it as Ctrl-C ends a command; either way, it is gone on return."""
    (scratch / _CALL).write_bytes(pickle.dumps(call))
    variables = {FOLDER_VARIABLE: str(scratch), "PYTHONIOENCODING": "utf-8"}
    with (
        ManagedProcess(python_command(__name__), variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child,
        selectors.DefaultSelector() as pipes,
    ):
        for pipe, sink in ((child.stdout, sys.stdout.write), (child.stderr, sys.stderr.write)):
            assert pipe
            pipes.register(pipe, selectors.EVENT_READ, (codecs.getincrementaldecoder("utf-8")("replace"), sink))
        try:
            _relay(child, pipes, stop.is_set)  # the command's own waits have deadlines
        finally:
            try:
                child.end_within(grace_s)
                kill_at = time.monotonic() + grace_s
                _relay(child, pipes, lambda: time.monotonic() > kill_at)
            finally:
                child.end_within(0)
    if (exit := child.wait()).code:
        raise error_of(exit.code, exit.failure or f"the call's process {exit}. Its output is above.")
    result: T = pickle.loads((scratch / _RESULT).read_bytes())
    return result


def _relay(child: ManagedProcess, pipes: selectors.BaseSelector, enough: Callable[[], bool]) -> None:
    """Through Python's streams, since a notebook does not show what is written to the process's own."""
    while not enough():
        ended = child.exit is not None
        ready = pipes.select(0 if ended else _POLL_S)
        if ended and not ready:
            return
        for key, _ in ready:
            decoder, sink = key.data
            if data := os.read(key.fd, 65536):
                sink(decoder.decode(data))
            else:
                pipes.unregister(key.fileobj)


def _in_child() -> None:
    scratch = Path(os.environ[FOLDER_VARIABLE])
    call = pickle.loads((scratch / _CALL).read_bytes())
    (scratch / _RESULT).write_bytes(pickle.dumps(call()))


if __name__ == "__main__":
    run_main("rl", _in_child)
