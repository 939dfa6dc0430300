"""`rl check CONFIG`."""

from contracts.config import parse_config_arguments
from contracts.config.section import server_url
from inflight_common.errors import ConfigError
from inflight_rl.commands.arguments import command_parser


def main(argv: list[str]) -> None:
    about = "Run a group of each environment as training would, and show transcripts, rewards and likely mistakes."
    parser = command_parser("check", about)
    parser.add_argument("--groups", type=int, default=1, metavar="N", help="how many examples of each environment")
    parser.add_argument("--full", action="store_true", help="show every rollout whole, not the best and worst clipped")
    parser.add_argument("--url", type=server_url, action="append", default=[], help="a running server, as it is")
    parser.add_argument("--served-model", metavar="NAME", help="the model to ask that server for")
    config, arguments = parse_config_arguments(parser, argv)
    if arguments.groups < 1:
        raise ConfigError("--groups must be at least 1.")

    from inflight_rl.check.checking import check

    check(config, arguments.url, arguments.served_model, arguments.groups, arguments.full)
