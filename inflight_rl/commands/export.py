"""`rl export RUN OUT`."""

import json
import os
import sys

from inflight_common.runtime.process import python_command
from inflight_rl.commands.arguments import command_parser


def main(argv: list[str]) -> None:
    parser = command_parser("export", "Write a run's weights as a plain model folder.")
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("out", metavar="OUT", help="the folder to make")
    parser.add_argument("--step", type=int, metavar="N", help="by default, the newest")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="by default, that of the published weights, or float32 where that would round a merged adapter away",
    )
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter by itself, without merging it")
    arguments = parser.parse_args(argv)
    # The work needs torch, so the trainer's program takes this process over.
    os.execv(sys.executable, python_command("trainer.export", json.dumps(vars(arguments))))
