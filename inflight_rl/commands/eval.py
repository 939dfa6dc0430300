"""`rl eval CONFIG`: evaluate published weights, or any OpenAI-compatible endpoint, with no trainer."""

import argparse
from pathlib import Path

from contracts.config import parse_config_arguments
from contracts.config.section import server_url


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="rl eval", description="Evaluate a model on the held-out examples.")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--step", type=int, help="the run's weights after this step; 0 is the base model")
    source.add_argument("--url", type=server_url, action="append", default=[], help="an endpoint, as it is")
    parser.add_argument("--served-model", metavar="NAME", help="the model to ask the endpoint for")
    parser.add_argument("--transcripts", metavar="FILE", type=Path, help="by default, a new file in the run's evals/")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each environment")
    config, arguments = parse_config_arguments(parser, argv)

    from inflight_rl.launch.evaluation import run  # only now, so that --help is quick

    return run(config, arguments)
