"""`inference CONFIG`: serve the run's model, with stock vLLM or the embedded server."""

import argparse
import re
import socket
from pathlib import Path

from loguru import logger

from contracts.config import load_config, parse_config_arguments
from contracts.config.model import check_model
from contracts.config.reading.command_line import command_line_layers
from contracts.config.section import server_url
from contracts.store.folder import RunFolder
from inference.backend import make_backend
from inference.choice import choose_backend
from inference.lifetime import end_after_run
from inflight_common.errors import ConfigError
from inflight_common.host.network import check_port
from inflight_common.runtime.doing import doing
from inflight_common.runtime.logs import log_to_file
from inflight_common.runtime.process import run_main

_JOINING = argparse.ArgumentParser(prog="inference", add_help=False, allow_abbrev=False)
_JOINING.add_argument(
    "--join", metavar="URL", help="in place of CONFIG: a run's orchestrator.listen, as http://host:port"
)
_JOINING.add_argument("--advertise", type=server_url, metavar="URL", help="where that run reaches this server")
_JOINING.add_argument("--certificate", type=Path, metavar="FILE", help="to trust for an https address")


def main() -> None:
    run_main("inference", _serve)


def _serve() -> None:
    parser = argparse.ArgumentParser(prog="inference", description="Serve a run's model.", parents=[_JOINING])
    joining, words = _JOINING.parse_known_args()
    if joining.join:
        return _join(joining, words)
    if joining.advertise or joining.certificate:
        raise ConfigError("--advertise and --certificate are for --join. Add that in place of the config.")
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
    return None


def _join(arguments: argparse.Namespace, words: list[str]) -> None:
    from contracts.joining.address import RunAddress
    from inference.joined import ServerHost
    from inflight_common.runtime.scratch import scratch_folder

    for layer in command_line_layers(words):
        if layer.key[:1] != ("inference",):
            raise ConfigError("--join takes the run's own config. Only keys of [inference] can be set beside it.")
    load_config({"output_dir": "run", "model.name": "base"}, words)  # now, and not after a download
    address = RunAddress(arguments.join, arguments.certificate)
    with scratch_folder() as scratch:
        ServerHost(address, scratch, words, arguments.advertise).run()


if __name__ == "__main__":
    main()
