"""`rl sft CONFIG [--key value ...]`."""

from contracts.config import parse_config_arguments
from inflight_rl.commands.arguments import command_parser


def main(argv: list[str]) -> None:
    parser = command_parser("sft", "Train on the demonstrations of [sft], with no server. Run again, it resumes.")
    config, _ = parse_config_arguments(parser, argv)

    from inflight_rl.training import warm_up

    warm_up(config)
