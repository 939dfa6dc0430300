"""`rl check CONFIG`."""

import argparse

from contracts.config import parse_config_arguments
from contracts.config.section import server_url
from inflight_common.errors import ConfigError
from orchestrator.scheduling.preflight import check_environments


def main(argv: list[str]) -> int:
    about = "Run a group of each environment as training would, and show transcripts, rewards and likely mistakes."
    parser = argparse.ArgumentParser(prog="rl check", description=about)
    parser.add_argument("--groups", type=int, default=1, metavar="N", help="how many examples of each environment")
    parser.add_argument("--full", action="store_true", help="show every rollout whole, not the best and worst clipped")
    parser.add_argument("--url", type=server_url, action="append", default=[], help="a running server, as it is")
    parser.add_argument("--served-model", metavar="NAME", help="the model to ask that server for")
    config, arguments = parse_config_arguments(parser, argv)
    if arguments.groups < 1:
        raise ConfigError("--groups must be at least 1.")
    check_environments(config)

    from inflight_rl.check.checking import check  # here, so that --help answers at once

    check(config, arguments.url, arguments.served_model, arguments.groups, arguments.full)
    return 0
