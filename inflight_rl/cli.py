"""`rl`: finds the command and runs it. Nothing else is imported until then, so that help comes at once."""

import argparse
import difflib
import importlib
import shlex
import sys
from typing import NoReturn

# Each is a module of `commands`.
COMMANDS = {
    "init": "write a commented config to start from",
    "train": "start and supervise a run; run again, it resumes",
    "sft": "train on demonstrations, with no server",
    "worker": "run environments on this host, for a run elsewhere",
    "status": "show a run's progress and processes; --watch follows it",
    "report": "write one HTML page of curves and transcripts",
    "track": "send a run's curves to its trackers",
    "metrics": "print a JSON line for each step",
    "rollouts": "print a JSON line for each rollout in a batch",
    "eval": "evaluate a model on the held-out examples",
    "examples": "print a JSON line for each training example",
    "check": "run a group of each environment, and show likely mistakes",
    "envs": "list the installed environments",
    "new-env": "write a working environment package to start from",
    "fit": "tell whether a run fits its GPUs, with no GPU and no weights",
    "plan": "simulate the scheduler on a workload, or on a run's durations",
    "export": "write a run's weights as a plain model folder",
    "rewind": "take a run back to an earlier checkpoint",
    "fork": "start a new run from another's checkpoint",
    "schema": "print the config's JSON Schema, for editors",
}
_SYNONYMS = {"run": "train", "start": "train", "resume": "train"}


def main() -> NoReturn:
    parser, words = _parser(), sys.argv[1:]
    if not words:
        parser.print_help()
        parser.exit(2)
    if words[0].startswith("@") or (words[0].startswith("--") and words[1:2] == ["@"]):  # as prime-rl's users type it
        words = ["train", *words]
    if "--version" in words[:2]:
        from importlib.metadata import version

        print(f"inflight-rl {version('inflight-rl')}")
        parser.exit()
    command = parser.parse_args(words[:1]).command
    if command not in COMMANDS:
        parser.error(_no_such_command(words[0]))

    from inflight_common.runtime.process import run_main

    run_main("rl", lambda: run(command, words[1:]))


def run(command: str, argv: list[str]) -> int | None:
    code: int | None = importlib.import_module(f"inflight_rl.commands.{command.replace('-', '_')}").main(argv)
    return code


def _no_such_command(word: str) -> str:
    if word.endswith(".toml"):
        return f"name a command first, as in: rl train {shlex.quote(word)}"
    close = _SYNONYMS.get(word) or next(iter(difflib.get_close_matches(word, COMMANDS, n=1)), None)
    guess = f"Did you mean {close}? " if close else ""
    return f"there is no command {word!r}. {guess}Choose from {', '.join(COMMANDS)}."


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items())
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
