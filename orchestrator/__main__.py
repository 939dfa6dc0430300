"""`orchestrator CONFIG`."""

import argparse

from contracts.config import parse_config_arguments
from contracts.preflight import check_model
from contracts.process import log_to_file, run_main
from contracts.store.folder import RunFolder
from orchestrator.loop import run_interruptibly
from orchestrator.preflight import check_environments
from orchestrator.run import orchestrate


def main() -> None:
    run_main("orchestrator", _orchestrate)


def _orchestrate() -> None:
    about = "Run rollouts against the inference servers, and write batches for the trainer."
    config, _ = parse_config_arguments(argparse.ArgumentParser(prog="orchestrator", description=about))
    check_environments(config)
    check_model(config.model)
    folder = RunFolder.claim(config)
    with folder.processes.hold("orchestrator"):
        log_to_file(folder.logs / "orchestrator.log")
        folder.record_config(config)
        run_interruptibly(lambda: orchestrate(config, folder))


if __name__ == "__main__":
    main()
