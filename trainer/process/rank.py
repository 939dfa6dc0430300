"""One rank's life: it ends with its launcher, and leaves its failure for the launcher to tell."""

import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from loguru import logger

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.errors import ExitCode
from inflight_common.runtime.logs import log_to_file, log_to_terminal
from inflight_common.runtime.process import supervision
from inflight_common.runtime.reaper import signal_on_parents_death
from inflight_common.runtime.stopping import stop, stop_signals
from inflight_common.runtime.vitals import vitals
from trainer.process.failures import describe
from trainer.world import World

_SECONDARY_DELAY_S = 10  # the first node to exit is the one that a supervisor names, so it should be the one at fault
_MESSAGE_CHARACTERS = 2000  # a report has to fit a pipe that nobody reads yet


def listed_name(rank: int) -> str:
    return f"rank-{rank}"


def run_rank(config: Config, variables: dict[str, str], launcher: int, reports: Connection) -> NoReturn:
    _end_with(launcher)
    os.environ.update(variables)
    rank, folder = int(variables["RANK"]), RunFolder(config.output_dir)
    log = folder.logs / (f"trainer-rank{rank}.log" if rank else "trainer.log")
    log_to_terminal("trainer")
    if rank:
        logger.remove()
    log_to_file(log, config.log.json_lines)
    code: int = ExitCode.FAILED
    try:
        code = _train(config, folder, rank)
    except BaseException as error:  # torch's checkpoint errors are no `Exception`
        report = describe(error, rank, log, config)
        reports.send((report.is_secondary, int(report.code), report.message[:_MESSAGE_CHARACTERS]))
        logger.opt(exception=error).debug("rank {} failed", rank)
        if report.is_secondary and not stop.requested:
            time.sleep(_SECONDARY_DELAY_S)
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(code)  # a thread may be stuck in a collective


def _train(config: Config, folder: RunFolder, rank: int) -> ExitCode:
    with folder.processes.hold("rank", listed_name(rank)), ExitStack() as graceful:
        from trainer.loop import train

        def on_ready() -> None:
            graceful.enter_context(stop.deferred())
            stop.listen()
            vitals.running()

        with World.joined(config) as world:
            finished = train(config, folder, world, "DEBUG" if supervision()[0] else "INFO", on_ready)
    return ExitCode.FINISHED if finished else ExitCode.INTERRUPTED


def _end_with(launcher: int) -> None:
    # Until it trains a rank has nothing to save, and Python's handlers would wait for a collective to return.
    for number in stop_signals():
        signal.signal(number, signal.SIG_DFL)
    if stop.requested:  # the launcher's handler took it, just before or after the fork
        signal.raise_signal(signal.SIGTERM)
    stop.grace_s = None  # the launcher keeps the time
    signal_on_parents_death(signal.SIGKILL)
    if os.getppid() != launcher:
        signal.raise_signal(signal.SIGKILL)
