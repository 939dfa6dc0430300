"""`rl rewind RUN --step N`."""

from inflight_common.text import counted
from inflight_rl.commands.arguments import run_parser
from inflight_rl.lineage.rewind import rewind


def main(argv: list[str]) -> None:
    parser = run_parser("rewind", "Take a stopped run back to an earlier step. What came later is kept in aside/.")
    parser.add_argument("--step", metavar="N", type=int, required=True, help="the last step to keep")
    arguments = parser.parse_args(argv)
    replayed = rewind(arguments.run, arguments.step)
    replay = f" It first replays {counted(replayed, 'step')} from the state before." if replayed else ""
    print(f"The same `rl train` command now goes on with step {arguments.step + 1}.{replay}")
