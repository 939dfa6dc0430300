"""`rl fork RUN NEW [--step N]`."""

import shlex
from pathlib import Path

from inflight_rl.commands.arguments import run_parser
from inflight_rl.lineage.fork import fork


def main(argv: list[str]) -> None:
    parser = run_parser("fork", "Make a new run from a checkpoint, to train on with other environments or rewards.")
    parser.add_argument("new", metavar="NEW", type=Path, help="the new run's output_dir")
    parser.add_argument("--step", metavar="N", type=int, help="of a checkpoint; by default, the newest")
    arguments = parser.parse_args(argv)
    step = fork(arguments.run, arguments.new, arguments.step)
    print(f"{arguments.new} goes on from step {step}. With a config of the same model, and max_steps above {step}:")
    print(f"rl train CONFIG --output_dir {shlex.quote(str(arguments.new))}")
