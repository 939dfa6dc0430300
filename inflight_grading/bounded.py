"""Runs a function on a model's text in a child process, with limits on its CPU time and its memory.

Neither a thread nor a signal handler can stop native code, such as 9^{9^9} or a regular expression that backtracks.
The limit is on CPU time so that a busy machine changes no verdict.
"""

import json
import logging
import os
import pkgutil
import resource
import selectors
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

CPU_S = 5.0
MEMORY_BYTES = 2**30
_SILENT_S = 300.0  # for a child that is frozen, and so uses no CPU time

_threads = ThreadPoolExecutor(min(4, os.cpu_count() or 1), thread_name_prefix="grading")
_own = threading.local()  # each thread has one child, which ends when its input closes


def verdict(function: str, *arguments: Any, cpu_s: float | None = None) -> Future[bool]:
    """What "module:function" says of arguments that JSON holds. False if it runs into a limit.

    Were that a failure, the rollout would be run again, and a model could escape a bad reward by writing such text.
    """
    return _threads.submit(_ask, function, arguments, cpu_s or CPU_S)


def _ask(function: str, arguments: tuple[Any, ...], cpu_s: float) -> bool:
    child: subprocess.Popen[bytes] | None = getattr(_own, "child", None)
    if child is None or child.poll() is not None:
        command = [sys.executable, "-P", "-m", __name__]
        child = _own.child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert child.stdin
    assert child.stdout
    with suppress(BrokenPipeError), selectors.DefaultSelector() as output:
        child.stdin.write(json.dumps([function, arguments, cpu_s]).encode() + b"\n")
        child.stdin.flush()
        output.register(child.stdout, selectors.EVENT_READ)
        if not output.select(_SILENT_S):
            child.kill()
        elif line := child.stdout.readline():
            if isinstance(answer := json.loads(line), str):
                raise ImportError(f"{function} does not load in {sys.executable}: {answer}")
            return bool(answer)
    child.communicate()
    if child.returncode != -signal.SIGPROF:
        raise ChildProcessError(f"the process that runs {function} ended with code {child.returncode}")
    _warn_once(cpu_s)
    return False


@cache
def _warn_once(cpu_s: float) -> None:
    logging.getLogger(__name__).warning(
        "grading a reply took over %g s of CPU time, or too much memory. Such replies count as wrong.", cpu_s
    )


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, whatever it is doing
    with suppress(ValueError):  # macOS has no such limit, and a lower one may be in force
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, arguments, cpu_s = json.loads(line)
        try:
            function = pkgutil.resolve_name(name)  # importing is not the reply's doing, so is not timed
        except Exception as error:
            print(json.dumps(str(error)), file=answers, flush=True)
            continue
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        try:
            result = bool(function(*arguments))
        except MemoryError:
            signal.raise_signal(signal.SIGPROF)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
