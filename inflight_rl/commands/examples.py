"""`rl examples CONFIG`."""

from contracts.config import parse_config_arguments
from inflight_rl.commands.arguments import command_parser


def main(argv: list[str]) -> int:
    about = "Print a JSON line for each training example: env, example_id, prompt and answer."
    config, _ = parse_config_arguments(command_parser("examples", about), argv)

    from inflight_rl.environments.examples import print_examples

    return print_examples(config)
