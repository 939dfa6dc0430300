"""`rl status RUN [--json | --watch]`."""

from contracts.store.folder import RunFolder
from inflight_rl.commands.arguments import run_parser
from inflight_rl.data.output import print_json


def main(argv: list[str]) -> None:
    parser = run_parser("status", "Show a run's progress, its processes, its problems, and what limits it.")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--json", action="store_true", help="print one JSON object")
    mode.add_argument("--watch", action="store_true", help="follow the run until it finishes; Ctrl-C leaves it running")
    arguments = parser.parse_args(argv)
    folder = RunFolder.open(arguments.run)

    from inflight_rl.view.status import print_status, status_row, watch

    if arguments.json:
        print_json(status_row(folder))
    elif arguments.watch:
        watch(folder)
    else:
        print_status(folder)
