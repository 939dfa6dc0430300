"""Runs this node's ranks under torchrun's agent, and turns their failure into one message."""

import importlib
import logging
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from contracts.config import Config
from contracts.errors import ConfigError, RunError
from contracts.store.folder import RunFolder
from contracts.waiting import Wait
from trainer.model.resources import LESS_MEMORY
from trainer.process.meeting import meet
from trainer.process.rank import reported_failure, run_rank


def launch(config: Config, folder: RunFolder, by_hand: bool) -> None:
    _check_devices(config)
    logging.disable(logging.ERROR)  # torchrun's own account of a stop or a failure runs to pages
    meeting = meet(config)
    name = f"trainer-{meeting.node}" if meeting.node else "trainer"
    _outwait_dying_ranks(folder, name)
    with folder.processes.hold("trainer", name), tempfile.TemporaryDirectory(prefix="trainer-") as reports:
        # Forked ranks share one import of torch and transformers, but neither CUDA nor macOS survives a fork.
        fork = sys.platform == "linux" and not torch.cuda.is_available()
        if fork:
            importlib.import_module("trainer.loop")
        meeting.wait_for_all()
        settings = LaunchConfig(
            min_nodes=config.trainer.nodes,
            max_nodes=config.trainer.nodes,
            nproc_per_node=config.trainer.ranks,
            run_id="trainer",
            rdzv_backend="static",
            rdzv_endpoint=meeting.endpoint,
            rdzv_configs={"rank": meeting.node},
            max_restarts=0,
            start_method="fork" if fork else "spawn",
            logs_specs=DefaultLogsSpecs(log_dir=reports),
        )
        try:
            elastic_launch(settings, run_rank)(config, by_hand, os.getpid(), Path(reports))
        except SignalException:
            raise KeyboardInterrupt from None
        except ChildFailedError as error:
            raise _explain(error, Path(reports)) from None


def _check_devices(config: Config) -> None:
    gpus, ranks = torch.cuda.device_count(), config.trainer.ranks
    if 0 < gpus < ranks:
        raise ConfigError(f"trainer.ranks is {ranks}, but the trainer sees {gpus} GPUs. Set it to {gpus} or less.")
    if config.trainer.cpu_offload and not gpus:
        raise ConfigError("trainer.cpu_offload moves state off the GPU, and there is no GPU. Remove it.")


def _outwait_dying_ranks(folder: RunFolder, name: str) -> None:
    """A killed launcher's ranks keep its lock until the kernel has freed their memory."""

    def gone() -> bool:
        holders = [each for each in folder.processes.alive() if (each.name, each.host) == (name, socket.gethostname())]
        return all(psutil.pid_exists(holder.pid) for holder in holders)

    Wait("the last trainer's ranks to end", 30, "End them, and start again.").block_until(gone)


def _explain(error: ChildFailedError, reports: Path) -> BaseException:
    rank, failure = error.get_first_failure()
    if failure.exitcode in (-signal.SIGINT, -signal.SIGTERM):
        return KeyboardInterrupt()
    if failure.exitcode < 0:
        hint = f" If the machine ran out of memory: {LESS_MEMORY}" if failure.exitcode == -signal.SIGKILL else ""
        return RunError(f"rank {rank} was killed by {failure.signal_name()}. Start again to resume.{hint}")
    return reported_failure(reports) or RunError(f"rank {rank} exited with code {failure.exitcode}.")
