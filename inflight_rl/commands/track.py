"""`rl track RUN`: sends what a run's trackers lack, after an outage, or to one that the run never had."""

import argparse
from pathlib import Path

from contracts.config import load_config
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, ExitCode


def main(argv: list[str]) -> int:
    about = "Send a run's curves to its trackers. Keys can be set, as in --trackers.tensorboard true."
    parser = argparse.ArgumentParser(prog="rl track", description=about, allow_abbrev=False)
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's output_dir")
    arguments, overrides = parser.parse_known_args(argv)
    folder = RunFolder.open(arguments.run)
    config = load_config(folder.saved_config().as_written(), overrides)
    if not config.trackers.enabled:
        raise ConfigError("this run has no tracker. Add --trackers.tensorboard true, or --trackers.wandb.project NAME.")
    if any(process.role == "tracker" for process in folder.processes.alive()):
        raise ConfigError("this run's trackers are running, and catch up by themselves. Try again once it has ended.")

    from orchestrator.scheduling.loop import run_interruptibly
    from orchestrator.scheduling.reporting.trackers.keeper import catch_up, check_trackers

    check_trackers(config)
    run_interruptibly(lambda: catch_up(config, folder))
    print(f"{' and '.join(config.trackers.enabled)}: sent up to step {folder.weights.newest()}")
    return ExitCode.FINISHED
