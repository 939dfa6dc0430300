"""What every one of our processes does alike: logging, exit codes, and ending with its parent."""

import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from loguru import logger

from contracts.errors import ExitCode, RunError, leaf_errors

PARENT_VARIABLE = "INFLIGHT_PARENT_PID"
_ORPHAN_GRACE_S = 5.0


def python_command(module: str, *arguments: str, python: str = sys.executable) -> list[str]:
    """The command that runs one of our modules. `-P` keeps a user's own `trainer.py` from being found first."""
    return [python, "-P", "-m", module, *arguments]


def child_environment(**variables: str) -> dict[str, str]:
    """The environment of a child that must not outlive this process. Start it in a session of its own."""
    return {**os.environ, PARENT_VARIABLE: str(os.getpid()), **variables}


def end_with_parent() -> None:
    """If our parent asked for it, end when it is gone, even if it was killed, and take our process group along."""
    parent = int(os.environ.pop(PARENT_VARIABLE, "0"))
    if not parent:
        return

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        kill = os.killpg if os.getpgrp() == os.getpid() else os.kill
        kill(os.getpid(), signal.SIGTERM)
        time.sleep(_ORPHAN_GRACE_S)
        kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def log_to_terminal(role: str) -> None:
    logger.remove()
    line = f"<dim>{{time:HH:mm:ss}}</dim> {role}: <level>{{message}}</level>"
    # `diagnose` would print the values of variables, keys among them.
    logger.add(sys.stderr, level="INFO", format=line, backtrace=False, diagnose=False)


def log_to_file(path: Path) -> None:
    line = "{time:YYYY-MM-DD HH:mm:ss.SSS} {level: <7} {message}"
    logger.add(path, level="DEBUG", format=line, backtrace=False, diagnose=False)


def run_main(role: str, main: Callable[[], int | None]) -> NoReturn:
    """Run a command and exit. Known failures get one message and no traceback; SIGTERM acts as Ctrl-C does."""
    log_to_terminal(role)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not end a run
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    end_with_parent()
    try:
        code = main() or ExitCode.FINISHED
        sys.stdout.flush()
    except SystemExit:
        raise
    except BrokenPipeError:  # the reader of our output, `head` say, has had enough
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = ExitCode.FINISHED
    except BaseException as error:
        code = _report(error)
    sys.exit(int(code))


def _report(error: BaseException) -> ExitCode:
    leaves = leaf_errors(error)
    for leaf in leaves:
        if isinstance(leaf, RunError):
            logger.error("error: {}", leaf)
            return leaf.exit_code
    if any(isinstance(leaf, KeyboardInterrupt) for leaf in leaves):
        return ExitCode.INTERRUPTED
    logger.opt(exception=error).error("stopped by an unexpected error")
    return ExitCode.FAILED
