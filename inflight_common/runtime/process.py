"""What every one of our processes does alike: exit codes, and ending with its parent."""

import ctypes
import gc
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from loguru import logger

from inflight_common.errors import DamagedFileError, ExitCode, RunError, in_one_line, leaf_errors
from inflight_common.host.disk import full_disk
from inflight_common.runtime import clock
from inflight_common.runtime.logs import log_to_terminal
from inflight_common.runtime.stopping import stop
from inflight_common.runtime.vitals import vitals

PARENT_VARIABLE = "INFLIGHT_PARENT_PID"
LIFE_VARIABLE = "INFLIGHT_LIFE"
RESTARTS_VARIABLE = "INFLIGHT_RESTARTS"
ORPHAN_GRACE_S = 5.0
_PR_SET_PDEATHSIG = 1
_PARTS = ("orchestrator", "trainer", "inference")


def python_command(module: str, *arguments: str, python: str = sys.executable) -> list[str]:
    """The command that runs one of our modules. `-P` keeps a user's own `trainer.py` from being found first."""
    return [python, "-P", "-m", module, *arguments]


def child_environment(**variables: str) -> dict[str, str]:
    """The environment of a child that must not outlive this process. Start it in a session of its own."""
    return {**os.environ, PARENT_VARIABLE: str(os.getpid()), **variables}


def supervision() -> tuple[str, int]:
    """The supervisor's name for this start of the part, empty if it was started by hand, and its restarts so far."""
    return os.environ.get(LIFE_VARIABLE, ""), int(os.environ.get(RESTARTS_VARIABLE, "0"))


def signal_group(leader: int, number: int) -> None:
    """It may be gone already. macOS calls that a lack of permission."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def signal_on_parents_death(number: int) -> None:
    """Only Linux can. It reaches a frozen process too, which no thread of its own could end."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def end_with_parent() -> None:
    """If our parent asked for it, end when it is gone, even if it was killed, and take our process group along."""
    parent = int(os.environ.pop(PARENT_VARIABLE, "0"))
    if not parent:
        return
    signal_on_parents_death(signal.SIGCONT)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        kill = os.killpg if os.getpgrp() == os.getpid() else os.kill
        kill(os.getpid(), signal.SIGTERM)
        clock.sleep(ORPHAN_GRACE_S)
        kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def run_main(role: str, main: Callable[[], int | None]) -> NoReturn:
    """Run a command and exit. Known failures get one message and no traceback; SIGTERM acts as Ctrl-C does."""
    gc.set_threshold(50_000)  # by default, collections take a sixth of importing torch or verifiers
    log_to_terminal(role)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not end a run
    try:
        stop.listen()
        end_with_parent()
        code = main() or ExitCode.FINISHED
        sys.stdout.flush()
    except SystemExit:
        raise
    except BrokenPipeError:  # the reader of our output, `head` say, has had enough
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = ExitCode.FINISHED
    except BaseException as error:
        code = _report(error, role in _PARTS)
    stop.exit_within_grace(code)
    gc.freeze()  # or Python walks all that torch has imported on its way out
    sys.exit(int(code))


def part_exit_code(error: BaseException) -> ExitCode:
    """A part that has worked may get past damage, or past a surprise. One that never got going would only repeat it."""
    if isinstance(error, RunError) and not isinstance(error, DamagedFileError):
        return error.exit_code
    return ExitCode.CRASHED if vitals.state == "running" or supervision()[1] else ExitCode.FAILED


def _report(error: BaseException, is_part: bool) -> ExitCode:
    leaves = leaf_errors(full_disk(error) or error)
    for leaf in leaves:
        if isinstance(leaf, RunError):
            logger.error("error: {}", leaf)
            return part_exit_code(leaf) if is_part else leaf.exit_code
    if any(isinstance(leaf, KeyboardInterrupt) for leaf in leaves):
        return stop.code
    logger.opt(exception=error).error("stopped by an unexpected error")
    # The last line is the one that is quoted, and a traceback may end in a group's frame or in a message's tail.
    logger.error("error: {}", in_one_line(leaves[0]))
    return part_exit_code(error) if is_part else ExitCode.FAILED
