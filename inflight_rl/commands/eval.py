"""`rl eval CONFIG`."""

import json
from pathlib import Path
from typing import Any

from contracts.config import parse_config_arguments
from contracts.config.section import server_url
from inflight_rl.commands.arguments import add_demonstration_flags, command_parser


def main(argv: list[str]) -> None:
    parser = command_parser("eval", "Evaluate a model on the held-out examples.")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--step", type=int, help="the run's weights after this step; 0 is the base model")
    source.add_argument("--url", type=server_url, action="append", default=[], help="an endpoint, as it is")
    parser.add_argument("--served-model", metavar="NAME", help="the model to ask the endpoint for")
    parser.add_argument("--transcripts", metavar="FILE", type=Path, help="by default, a new file in the run's evals/")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each environment")
    add_demonstration_flags(parser, "run the training examples instead, and write the rollouts that reach a reward")
    parser.add_argument("--examples", metavar="N", type=int, help="for demonstrations: the first N of each environment")
    config, arguments = parse_config_arguments(parser, argv)

    from inflight_rl.evaluation.demonstrating import demonstrating
    from inflight_rl.evaluation.evaluation import evaluate, warn_of_left_out
    from orchestrator.scheduling.reporting.progress import describe_evaluation, say

    def show(env: str, step: int | None, figures: dict[str, Any]) -> None:
        if arguments.json:  # programs read these names, so nothing may rewrite them
            print(json.dumps({"env": env, "step": step, **figures}))
            warn_of_left_out(env, step, figures)
        else:
            say(describe_evaluation(env, figures))

    wanted = demonstrating(arguments.demonstrations, arguments.min_reward, arguments.examples)
    evaluate(config, arguments.step, arguments.transcripts, arguments.url, arguments.served_model, show, wanted)
