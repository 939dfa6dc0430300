"""One rank's life: it ends with its launcher, and reports why it did not finish."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import NoReturn

import torch
from loguru import logger

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, ExitCode
from inflight_common.host.cuda_driver import check_driver
from inflight_common.runtime.logs import log_to_file, log_to_terminal
from inflight_common.runtime.reaper import signal_on_parents_death
from inflight_common.runtime.stopping import stop, stop_signals
from inflight_common.runtime.vitals import vitals
from trainer.process.failures import STOPPED, RankFailure, describe
from trainer.world import World

_SECONDARY_DELAY_S = 10  # the first node to exit is the one that a supervisor names, so it should be the one at fault


def listed_name(rank: int) -> str:
    return f"rank-{rank}"


def hold_node(folder: RunFolder, node: int) -> AbstractContextManager[object]:
    return folder.processes.hold("trainer", f"trainer-{node}" if node else "trainer")


def check_devices(config: Config) -> None:
    check_driver(torch.version.cuda, torch.cuda.is_available())
    gpus, ranks = torch.cuda.device_count(), config.trainer.ranks
    if 0 < gpus < ranks:
        raise ConfigError(f"trainer.ranks is {ranks}, but the trainer sees {gpus} GPUs. Set it to {gpus} or less.")
    if config.trainer.cpu_offload and not gpus:
        raise ConfigError("trainer.cpu_offload moves state off the GPU, and there is no GPU. Remove it.")


def run_rank(config: Config, launcher: int, report: Callable[[RankFailure], int]) -> NoReturn:
    """As the rank that torchrun's variables name. `report` returns the code to exit with."""
    _end_with(launcher)
    rank, folder = int(os.environ["RANK"]), RunFolder(config.output_dir)
    log = folder.logs / (f"trainer-rank{rank}.log" if rank else "trainer.log")
    log_to_terminal("trainer")
    if rank:
        logger.remove()
    log_to_file(log, config.log.json_lines)
    code: int = ExitCode.FAILED
    try:
        code = ExitCode.FINISHED if _train(config, folder, rank) else report(STOPPED)
    except BaseException as error:
        logger.opt(exception=error).debug("rank {} failed", rank)
        code = report(failure := describe(error, rank, log, config))
        if failure.is_secondary and not stop.requested:
            time.sleep(_SECONDARY_DELAY_S)
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(code)  # a thread may be stuck in a collective


def _train(config: Config, folder: RunFolder, rank: int) -> bool:
    with folder.processes.hold("rank", listed_name(rank)), ExitStack() as graceful:
        from trainer.loop import train

        def on_ready() -> None:
            graceful.enter_context(stop.deferred())
            stop.listen()
            vitals.running()

        with World.joined(config) as world:
            return train(config, folder, world, on_ready)


def _end_with(launcher: int) -> None:
    # Until it trains a rank has nothing to save, and Python's handlers would wait for a collective to return.
    for number in stop_signals():
        signal.signal(number, signal.SIG_DFL)
    if stop.requested:  # the launcher's handler took it, just before or after the fork
        signal.raise_signal(signal.SIGTERM)
    signal_on_parents_death(signal.SIGKILL)

    def watch() -> None:  # for macOS, and for a launcher that was gone already
        while os.getppid() == launcher:
            time.sleep(1)
        os._exit(ExitCode.CRASHED)

    threading.Thread(target=watch, name="launcher", daemon=True).start()
