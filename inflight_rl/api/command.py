"""Runs an `rl` command in a child process, which may have signals and event loops as it likes."""

import codecs
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from inflight_common.errors import RunError, error_of, leaf_errors
from inflight_common.runtime.process import child_environment, python_command, run_main
from inflight_common.secrets import redact
from inflight_rl import cli
from orchestrator.worker.envs.handed_over import FOLDER_VARIABLE

_POLL_S = 0.1
_CAUSE = "cause.txt"


def run_command(
    words: Sequence[str], scratch: Path, stop: threading.Event, grace_s: float, show: Callable[[str], object]
) -> None:
    """`show` gets its output. Ctrl-C and `stop` end it as Ctrl-C ends the command; either way, it is gone on return."""
    with (
        subprocess.Popen(
            python_command(__name__, *words),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=child_environment(**{FOLDER_VARIABLE: str(scratch), "PYTHONIOENCODING": "utf-8"}),
            start_new_session=True,
        ) as child,
        selectors.DefaultSelector() as pipes,
    ):
        for pipe, sink in ((child.stdout, show), (child.stderr, sys.stderr.write)):
            assert pipe
            pipes.register(pipe, selectors.EVENT_READ, (codecs.getincrementaldecoder("utf-8")("replace"), sink))
        try:
            _relay(child, pipes, stop.is_set)  # the command's own waits have deadlines
        finally:
            try:
                child.send_signal(signal.SIGTERM)
                kill_at = time.monotonic() + grace_s
                _relay(child, pipes, lambda: time.monotonic() > kill_at)
            finally:
                child.kill()  # its own children follow it
    if child.returncode and not stop.is_set():
        cause = scratch / _CAUSE
        ended = f"rl {words[0]} ended with code {child.returncode}. Its output is above."
        raise error_of(child.returncode, cause.read_text(encoding="utf-8") if cause.exists() else ended)


def _relay(child: subprocess.Popen[bytes], pipes: selectors.BaseSelector, enough: Callable[[], bool]) -> None:
    """Through Python's streams, since a notebook does not show what is written to the process's own."""
    while not enough():
        ended = child.poll() is not None
        ready = pipes.select(0 if ended else _POLL_S)
        if ended and not ready:
            return
        for key, _ in ready:
            decoder, sink = key.data
            if data := os.read(key.fd, 65536):
                sink(decoder.decode(data))
            else:
                pipes.unregister(key.fileobj)


def _in_child() -> int:
    try:
        return cli.run(sys.argv[1], sys.argv[2:])
    except BaseException as error:
        if known := [leaf for leaf in leaf_errors(error) if isinstance(leaf, RunError)]:
            (Path(os.environ[FOLDER_VARIABLE]) / _CAUSE).write_text(redact(str(known[0])), encoding="utf-8")
        raise


if __name__ == "__main__":
    run_main("rl", _in_child)
