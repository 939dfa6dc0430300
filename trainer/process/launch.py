"""Runs this node's ranks, passes a stop on to them, and turns their failure into one message.

torchrun's agent does not fit: it ends ranks with the very signal on which they have to checkpoint.
"""

import importlib
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import torch

from contracts.config import Config
from contracts.store.folder import RunFolder
from contracts.store.processes import Processes
from inflight_common.errors import ConfigError, CrashError, ExitCode, RunError
from inflight_common.host.cuda_driver import check_driver
from inflight_common.runtime.stopping import stop, stop_signals
from inflight_common.runtime.vitals import vitals
from inflight_common.runtime.waiting import Wait
from inflight_common.runtime.watchdog import Watchdog, is_stopped
from trainer.model.resources import LESS_MEMORY
from trainer.process.failures import RankFailure, reported_failure
from trainer.process.rank import listed_name, run_rank
from trainer.process.rendezvous import join_rendezvous

_POLL_S = 0.1
_KILL_PATIENCE_S = 30  # freeing a GPU's memory can take seconds


def launch(config: Config, folder: RunFolder) -> None:
    _check_devices(config)
    rendezvous = join_rendezvous(config)
    with folder.processes.hold("trainer", f"trainer-{rendezvous.node}" if rendezvous.node else "trainer"):
        # Forked ranks share one import of torch and transformers, but neither CUDA nor macOS survives a fork.
        fork = sys.platform == "linux" and not torch.cuda.is_available()
        if fork:
            importlib.import_module("trainer.loop")
        rendezvous.wait_for_all()
        context, ranks = multiprocessing.get_context("fork" if fork else "spawn"), list[_Rank]()
        with stop.deferred():
            try:
                ranks.extend(
                    _Rank(context, config, rendezvous.variables(index)) for index in range(config.trainer.ranks)
                )
                _watch(ranks, folder.processes)
            finally:
                _kill(ranks)


class _Rank:
    def __init__(self, context: Any, config: Config, variables: dict[str, str]) -> None:
        self.number = int(variables["RANK"])
        self._reports, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=run_rank, args=(config, variables, os.getpid(), theirs))
        with theirs:
            self.process.start()
        self.watchdog = Watchdog(config.cluster.heartbeat_timeout_s, lambda: is_stopped(self.process.pid))
        self.running = False

    @property
    def code(self) -> int | None:
        code: int | None = self.process.exitcode
        return code

    def look(self, processes: Processes) -> None:
        listed = processes.last(listed_name(self.number))
        own = listed if listed and listed.pid == self.process.pid else None
        self.watchdog.look(own and own.beat)
        self.running = self.running or (own is not None and own.state != "starting")

    def send(self, number: int) -> None:
        if self.code is None:
            os.kill(self.process.pid, number)

    def report(self) -> RankFailure | None:
        with suppress(EOFError):
            return RankFailure(*self._reports.recv()) if self._reports.poll() else None
        return None


def _watch(ranks: list[_Rank], processes: Processes) -> None:
    """The deadlines are the ranks' own, and the grace period."""
    told = False
    while True:
        working, stopping = [rank for rank in ranks if rank.code is None], stop.requested
        if failed := [rank for rank in ranks if rank.code not in (None, 0, ExitCode.INTERRUPTED)]:
            raise _explain(min(failed, key=lambda rank: rank.code or 0), ranks)  # a killed one explains the others
        if not working:
            break
        for rank in working:
            rank.look(processes)
            if rank.watchdog.frozen:
                raise CrashError(f"rank {rank.number} {rank.watchdog.verdict}.")
            if stopping and not told:
                rank.send(signal.SIGTERM)
                rank.send(signal.SIGCONT)
        told = stopping
        if all(rank.running for rank in ranks):
            vitals.running()
        wait([rank.process.sentinel for rank in working], _POLL_S)
    if any(rank.code for rank in ranks):
        raise KeyboardInterrupt


def _kill(ranks: list[_Rank]) -> None:
    for rank in ranks:
        rank.send(signal.SIGKILL)
    ending = Wait("the killed ranks to end", _KILL_PATIENCE_S, "Check the GPUs and the file system.")
    ending.block_until(lambda: all(rank.code is not None for rank in ranks))


def _explain(failed: _Rank, ranks: list[_Rank]) -> BaseException:
    assert failed.code is not None
    if -failed.code in stop_signals():
        return KeyboardInterrupt()
    if failed.code < 0:
        hint = f" If the machine ran out of memory: {LESS_MEMORY}" if failed.code == -signal.SIGKILL else ""
        return CrashError(f"rank {failed.number} was killed by {signal.Signals(-failed.code).name}.{hint}")
    reports = [report for rank in ranks if (report := rank.report())]
    return reported_failure(reports) if reports else RunError(f"rank {failed.number} exited with code {failed.code}.")


def _check_devices(config: Config) -> None:
    check_driver(torch.version.cuda, torch.cuda.is_available())
    gpus, ranks = torch.cuda.device_count(), config.trainer.ranks
    if 0 < gpus < ranks:
        raise ConfigError(f"trainer.ranks is {ranks}, but the trainer sees {gpus} GPUs. Set it to {gpus} or less.")
    if config.trainer.cpu_offload and not gpus:
        raise ConfigError("trainer.cpu_offload moves state off the GPU, and there is no GPU. Remove it.")
