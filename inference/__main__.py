"""`inference CONFIG`: serve the run's model, with stock vLLM or the embedded server."""

import argparse
import re
import socket

from loguru import logger

from contracts.config import parse_config_arguments
from contracts.config.model import check_model
from contracts.store.folder import RunFolder
from inference.backend import make_backend
from inference.choice import choose_backend
from inference.lifetime import end_after_run
from inflight_common.host.network import check_port
from inflight_common.runtime.doing import doing
from inflight_common.runtime.logs import log_to_file
from inflight_common.runtime.process import run_main


def main() -> None:
    run_main("inference", _serve)


def _serve() -> None:
    parser = argparse.ArgumentParser(prog="inference", description="Serve a run's model.")
    config, _ = parse_config_arguments(parser)
    host, port = config.inference.host, config.inference.port
    check_port(host, port)
    check_model(config.model)
    choice = choose_backend(config)
    backend = make_backend(config, choice)
    folder = RunFolder.claim(config)
    name = re.sub(r"[^\w.-]", "_", f"inference-{socket.gethostname()}-{host}-{port}")
    with folder.processes.hold("inference", name):
        end_after_run(config.cluster, folder.processes)
        log = folder.logs / f"{name}.log"
        log_to_file(log, config.log.json_lines)
        doing("loading the model")
        logger.info("starting {} on {}:{}, because {}", choice.title, host, port, choice.reason)
        for warning in choice.warnings:
            logger.warning("{}", warning)
        backend.serve(folder.key(config), log)


if __name__ == "__main__":
    main()
