"""`orchestrator CONFIG`."""

import argparse

from contracts.config import parse_config_arguments
from contracts.config.model import check_model
from contracts.store import rewinding
from contracts.store.folder import RunFolder
from inflight_common.runtime.logs import log_to_file
from inflight_common.runtime.process import run_main
from inflight_common.runtime.stopping import stop
from inflight_common.runtime.vitals import vitals
from orchestrator.scheduling.loop import run_interruptibly
from orchestrator.scheduling.preflight import check_environments, warn_of_likely_mistakes


def main() -> None:
    run_main("orchestrator", _orchestrate)


def _orchestrate() -> None:
    about = "Run rollouts against the inference servers, and write batches for the trainer."
    config, _ = parse_config_arguments(argparse.ArgumentParser(prog="orchestrator", description=about))

    from orchestrator.scheduling.reporting.trackers.running import check_trackers
    from orchestrator.scheduling.run import orchestrate

    stop.grace_s = config.cluster.stop_timeout_s
    check_environments(config)
    check_trackers(config)
    check_model(config.model)
    folder = RunFolder.claim(config)
    with folder.processes.hold("orchestrator"):
        log_to_file(folder.logs / "orchestrator.log", config.log.json_lines)
        warn_of_likely_mistakes(config)
        rewinding.stop_if_rewound(folder, starting=True)
        run_interruptibly(lambda: orchestrate(config, folder))
        vitals.state = "finished"


if __name__ == "__main__":
    main()
