"""Runs this node's ranks with `torch.multiprocessing`, passes a stop on, and turns their failure into one message.

torchrun's agent does not fit: it listens on every interface, and waits 30 s for the peers of a rank that has died.
"""

import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.multiprocessing.spawn import ProcessExitedException, start_processes

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.errors import CrashError, ExitCode, RunError
from inflight_common.runtime.stopping import stop, stop_signals
from inflight_common.runtime.vitals import vitals
from inflight_common.runtime.watchdog import Watchdog, is_stopped
from trainer.model.resources import LESS_MEMORY
from trainer.process.failures import STOPPED, RankFailure, reported_failure
from trainer.process.rank import check_devices, hold_node, listed_name, run_rank
from trainer.process.rendezvous import join_rendezvous

_POLL_S = 0.1
_MESSAGE_CHARACTERS = 2000  # has to fit a pipe that nobody reads yet


def launch(config: Config, folder: RunFolder) -> None:
    check_devices(config)
    rendezvous, count = join_rendezvous(config), config.trainer.ranks
    with hold_node(folder, rendezvous.node):
        # Forked ranks share one import of torch and transformers, but neither CUDA nor macOS survives a fork.
        method = "fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
        if method == "fork":
            importlib.import_module("trainer.loop")
        rendezvous.wait_for_all()
        logging.getLogger(start_processes.__module__).setLevel(logging.ERROR)  # or it names each rank that it ends
        readers, writers = zip(*(Pipe(duplex=False) for _ in range(count)), strict=True)
        arguments, first = (config, rendezvous.variables(), os.getpid(), writers), rendezvous.node * count
        with stop.deferred():
            ranks = start_processes(_run_child, arguments, count, join=False, start_method=method)
            try:
                _monitor(ranks, first, config, folder)
            except ProcessExitedException as ended:
                raise _explain(first + ended.error_index, ended.exit_code, _received(readers)) from None
            finally:
                for process in ranks.processes:
                    process.kill()
    if _received(readers):
        raise KeyboardInterrupt


def _run_child(
    local_rank: int, config: Config, variables: list[dict[str, str]], launcher: int, pipes: Sequence[Connection]
) -> None:
    def report(failure: RankFailure) -> int:
        pipes[local_rank].send(failure._replace(message=failure.message[:_MESSAGE_CHARACTERS]))
        return 0 if failure == STOPPED else failure.code  # any other code would end a rank that is still saving

    os.environ.update(variables[local_rank])
    stop.grace_s = None  # the launcher keeps the time
    run_rank(config, launcher, report)


def _monitor(ranks: Any, first: int, config: Config, folder: RunFolder) -> None:
    """Until all have ended. The deadlines are the ranks' own, and the grace period."""
    processes, timeout_s = dict(enumerate(ranks.processes, first)), config.cluster.heartbeat_timeout_s
    watchdogs = {rank: Watchdog(timeout_s, partial(is_stopped, each.pid)) for rank, each in processes.items()}
    starting, told = set(processes), False
    while not ranks.join(_POLL_S, grace_period=0):
        vitals.beat()  # `join` waits for good for a killed rank that hangs in the kernel
        stopping = stop.requested
        for rank, process in processes.items():
            if not process.is_alive():
                continue
            listed = folder.processes.last(listed_name(rank))
            own = listed if listed and listed.pid == process.pid else None
            watchdogs[rank].look(own and own.beat)
            if watchdogs[rank].frozen:
                raise CrashError(f"rank {rank} {watchdogs[rank].verdict}.")
            if own and own.state != "starting":
                starting.discard(rank)
            if stopping and not told:
                process.terminate()
                os.kill(process.pid, signal.SIGCONT)
        told = stopping
        if not starting:
            vitals.running()


def _received(pipes: Sequence[Connection]) -> list[RankFailure]:
    return [pipe.recv() for pipe in pipes if pipe.poll()]


def _explain(rank: int, code: int, failures: list[RankFailure]) -> BaseException:
    if code == ExitCode.INTERRUPTED or -code in stop_signals():
        return KeyboardInterrupt()
    if code < 0:
        hint = f" If the machine ran out of memory: {LESS_MEMORY}" if code == -signal.SIGKILL else ""
        return CrashError(f"rank {rank} was killed by {signal.Signals(-code).name}.{hint}")
    return reported_failure(failures) if failures else RunError(f"rank {rank} exited with code {code}.")
