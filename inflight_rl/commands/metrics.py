"""`rl metrics RUN`."""

from contracts.store.folder import RunFolder
from inflight_common.errors import ExitCode
from inflight_rl.commands.reading import print_json, run_parser


def main(argv: list[str]) -> int:
    arguments = run_parser("metrics", "Print a JSON line for each trained or evaluated step.").parse_args(argv)
    for row in RunFolder.open(arguments.run).metrics.merged():
        print_json(row)
    return ExitCode.FINISHED
