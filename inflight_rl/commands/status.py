"""`rl status RUN [--json]`."""

from contracts.errors import ExitCode
from contracts.store.folder import RunFolder
from inflight_rl.commands.reading import print_json, run_parser


def main(argv: list[str]) -> int:
    parser = run_parser("status", "Show the newest published step, and the processes that work on the run.")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    folder = RunFolder.open(arguments.run)
    step, processes = folder.weights.newest(), folder.processes.alive()
    if arguments.json:
        print_json({"step": step, "processes": processes})
        return ExitCode.FINISHED
    print(f"step {step}, {'running' if processes else 'not running'}")
    for process in processes:
        name = "" if process.name == process.role else f"  {process.name!r}"
        print(f"  {process.role:<13}pid {process.pid} on {process.host}{name}")
    return ExitCode.FINISHED
