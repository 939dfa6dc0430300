"""`rl`: finds the command and runs it. Nothing else is imported until then, so that help comes at once."""

import argparse
import importlib
import sys
from typing import NoReturn

# Each module has `main(argv: list[str]) -> int`.
COMMANDS = {
    "train": ("inflight_rl.commands.train", "start and supervise a run; run again, it resumes"),
    "status": ("inflight_rl.commands.status", "show a run's step and its living processes"),
    "metrics": ("inflight_rl.commands.metrics", "print a JSON line for each step"),
    "rollouts": ("inflight_rl.commands.rollouts", "print a JSON line for each rollout in a batch"),
    "eval": ("orchestrator.commands.evaluate", "evaluate a model on the held-out examples"),
    "examples": ("orchestrator.commands.examples", "print a JSON line for each training example"),
    "check": ("orchestrator.commands.check.command", "run a group of each environment, and show likely mistakes"),
    "envs": ("orchestrator.commands.listing", "list the installed environments"),
    "new-env": ("inflight_rl.scaffold.command", "write a working environment package to start from"),
    "plan": ("inflight_rl.plan.command", "simulate the scheduler on a workload, or on a run's durations"),
    "export": ("inflight_rl.commands.export", "write a run's weights as a plain model folder"),
}


def main() -> NoReturn:
    parser = _parser()
    if len(sys.argv) == 1:
        parser.print_help()
        parser.exit(2)
    arguments = parser.parse_args(sys.argv[1:2])
    if arguments.version:
        from importlib.metadata import version

        print(f"inflight-rl {version('inflight-rl')}")
        parser.exit()
    if arguments.command not in COMMANDS:
        parser.error(f"there is no command {sys.argv[1]!r}. Choose from {', '.join(COMMANDS)}.")

    from contracts.process import run_main

    module, _ = COMMANDS[arguments.command]
    run_main("rl", lambda: int(importlib.import_module(module).main(sys.argv[2:])))


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<10}{purpose}" for name, (_, purpose) in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="rl",
        usage="rl COMMAND ...",
        description=f"Asynchronous reinforcement learning for language models.\n\ncommands:\n{listing}",
        epilog="`rl COMMAND --help` tells more.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    return parser
