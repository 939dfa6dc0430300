"""One rank's life: it ends with its launcher, and leaves its failure for the launcher to tell."""

import ctypes
import os
import re
import signal
import sys
import time
import warnings
from pathlib import Path

import msgspec
import torch
from loguru import logger

from contracts.config import Config
from contracts.errors import ConfigError, ExitCode, RunError
from contracts.process import PARENT_VARIABLE, end_with_parent, log_to_file, log_to_terminal
from contracts.store import files
from contracts.store.folder import RunFolder
from trainer.model.resources import LESS_MEMORY
from trainer.world import World

_PR_SET_PDEATHSIG = 1
_ECHO_DELAY_S = 10  # torchrun names only the first rank that it finds dead, which should be the one at fault


class _Report(msgspec.Struct, order=True):
    is_echo: bool  # of another rank's failure
    code: int
    message: str


def run_rank(config: Config, by_hand: bool, launcher: int, reports: Path) -> None:
    _end_with(launcher)
    rank, folder = int(os.environ["RANK"]), RunFolder(config.output_dir)
    log = folder.logs / (f"trainer-rank{rank}.log" if rank else "trainer.log")
    log_to_terminal("trainer")
    if rank:
        logger.remove()
    log_to_file(log)
    warnings.showwarning = lambda message, *_: logger.debug("a library warns: {}", message)
    try:
        from trainer.loop import train

        with World.joined(config) as world:
            train(config, folder, world, "INFO" if by_hand else "DEBUG")
    except BaseException as error:  # torch's checkpoint errors are no `Exception`
        try:
            report = _describe(error, rank, log)
            files.commit_record(reports / f"{rank}.json", report)
            logger.opt(exception=error).debug("rank {} failed", rank)
            if report.is_echo:
                time.sleep(_ECHO_DELAY_S)
        finally:
            os._exit(ExitCode.FAILED)  # a thread may be stuck in a collective


def reported_failure(reports: Path) -> RunError | None:
    found = [files.read_record(reports / f"{rank}.json", _Report) for rank in files.numbered(reports, "", ".json")]
    if not found:
        return None
    first = min(found)
    return (ConfigError if first.code == ExitCode.BAD_CONFIG else RunError)(first.message)


def _end_with(launcher: int) -> None:
    # Python's handlers would wait for a collective to return. Whatever a rank writes is atomic, so it can just die.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.environ[PARENT_VARIABLE] = str(launcher)
    end_with_parent()


def _describe(error: BaseException, rank: int, log: Path) -> _Report:
    if isinstance(error, RunError):
        return _Report(False, error.exit_code, str(error))
    text = str(error).strip().partition("\n")[0]
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        return _Report(False, ExitCode.FAILED, f"rank {rank} ran out of memory. {LESS_MEMORY}")
    if isinstance(error, torch.distributed.DistError) or re.search("gloo/transport|by peer", text):
        message = f"rank {rank} lost another rank, which died or froze. See the other ranks' logs, beside {log}."
        return _Report(True, ExitCode.FAILED, message)
    return _Report(False, ExitCode.FAILED, f"rank {rank}: {type(error).__name__}: {text}. The traceback is in {log}.")
