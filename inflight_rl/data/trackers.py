"""Sends what a run's trackers lack, after an outage, or to one that the run never had."""

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError
from orchestrator.scheduling.loop import run_interruptibly
from orchestrator.scheduling.reporting.trackers.running import catch_up, check_trackers


def send_to_trackers(config: Config, folder: RunFolder) -> None:
    if not config.trackers.enabled:
        raise ConfigError("this run has no tracker. Add --trackers.tensorboard true, or --trackers.wandb.project NAME.")
    if any(process.role == "tracker" for process in folder.processes.alive()):
        raise ConfigError("this run's trackers are running, and catch up by themselves. Try again once it has ended.")
    check_trackers(config)
    run_interruptibly(lambda: catch_up(config, folder))
