"""`rl metrics RUN`."""

from contracts.store.folder import RunFolder
from inflight_rl.commands.arguments import run_parser
from inflight_rl.data.output import print_json


def main(argv: list[str]) -> None:
    arguments = run_parser("metrics", "Print a JSON line for each trained or evaluated step.").parse_args(argv)
    for row in RunFolder.open(arguments.run).metrics.merged():
        print_json(row)
