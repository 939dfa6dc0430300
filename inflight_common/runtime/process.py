"""What every one of our processes does alike: its exit code, and the cause that its owner learns."""

import gc
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from loguru import logger

from inflight_common.errors import DamagedFileError, ExitCode, RunError, in_one_line, leaf_errors
from inflight_common.host.disk import full_disk
from inflight_common.runtime.logs import log_to_terminal
from inflight_common.runtime.reaper import FAILURE_BYTES, FAILURE_VARIABLE
from inflight_common.runtime.stopping import stop
from inflight_common.runtime.vitals import vitals
from inflight_common.secrets import redact

LIFE_VARIABLE = "INFLIGHT_LIFE"
RESTARTS_VARIABLE = "INFLIGHT_RESTARTS"
_PARTS = ("orchestrator", "trainer", "inference")


def python_command(module: str, *arguments: str, python: str = sys.executable) -> list[str]:
    """The command that runs one of our modules. `-P` keeps a user's own `trainer.py` from being found first."""
    return [python, "-P", "-m", module, *arguments]


def supervision() -> tuple[str, int]:
    """The supervisor's name for this start of the part, empty if it was started by hand, and its restarts so far."""
    return os.environ.get(LIFE_VARIABLE, ""), int(os.environ.get(RESTARTS_VARIABLE, "0"))


def run_main(role: str, main: Callable[[], int | None]) -> NoReturn:
    """Run a command and exit. Known failures get one message and no traceback; SIGTERM acts as Ctrl-C does."""
    gc.set_threshold(50_000)  # by default, collections take a sixth of importing torch or verifiers
    log_to_terminal(role)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not end a run
    try:
        stop.listen()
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
            _tell(str(leaf))
            return part_exit_code(leaf) if is_part else leaf.exit_code
    if any(isinstance(leaf, KeyboardInterrupt) for leaf in leaves):
        return stop.code
    logger.opt(exception=error).error("stopped by an unexpected error")
    _tell(in_one_line(leaves[0]))
    return part_exit_code(error) if is_part else ExitCode.FAILED


def _tell(cause: str) -> None:
    """The user, and the owner if this is a managed process. Its descendants have the variable, but not the pipe."""
    logger.error("error: {}", cause)
    reaper, _, pipe = os.environ.get(FAILURE_VARIABLE, "").partition(" ")
    if reaper == str(os.getppid()):
        with suppress(OSError):
            os.write(int(pipe), redact(cause).encode(errors="replace")[:FAILURE_BYTES])
