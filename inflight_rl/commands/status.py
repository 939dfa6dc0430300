"""`rl status RUN [--json | --watch]`."""

import sys
import time

from contracts.store.folder import RunFolder
from inflight_common.errors import ExitCode
from inflight_rl.commands.reading import print_json, run_parser


def main(argv: list[str]) -> int:
    parser = run_parser("status", "Show a run's progress, its processes, its problems, and what limits it.")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--json", action="store_true", help="print one JSON object")
    mode.add_argument("--watch", action="store_true", help="follow the run until it finishes; Ctrl-C leaves it running")
    arguments = parser.parse_args(argv)
    folder = RunFolder.open(arguments.run)
    if arguments.json:
        _print_json(folder)
    elif arguments.watch:
        from inflight_rl.view.watch import watch

        watch(folder)
    else:
        _print_picture(folder)
    return ExitCode.FINISHED


def _print_json(folder: RunFolder) -> None:
    from inflight_rl.view.follower import Follower
    from inflight_rl.view.limit import find_limit
    from inflight_rl.view.picture import seconds_left

    keys = ("role", "pid", "host", "name", "state", "restarts", "waiting")
    processes = [{key: getattr(process, key) for key in keys} for process in folder.processes.alive()]
    status: dict[str, object] = {"step": folder.weights.newest(), "processes": processes}
    if processes or folder.starts.newest():  # a folder of batches alone has no config
        look = Follower(folder).look(time.monotonic())
        status["problems"] = look.problems
        if processes:
            status |= {"seconds_left": seconds_left(look), "limit": find_limit(look)}
    print_json(status)


def _print_picture(folder: RunFolder) -> None:
    from rich.console import Console

    from inflight_rl.view.follower import Follower
    from inflight_rl.view.picture import picture

    look, console = Follower(folder).look(time.monotonic()), Console(width=None if sys.stdout.isatty() else 120)
    for line in picture(look, console, sys.maxsize)[1:]:
        console.print(line)
    for process in look.processes:
        if process.pid:
            name = "" if process.name == process.role else f"  {process.name!r}"
            print(f"  {process.role:<13}pid {process.pid} on {process.host}{name}")
