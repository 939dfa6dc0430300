"""The arguments that commands share."""

import argparse
import sys
from pathlib import Path


def command_parser(command: str, description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(prog=f"rl {command}", description=description)


def run_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = command_parser(command, description)
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's output_dir")
    return parser


def add_demonstration_flags(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument("--demonstrations", metavar="FILE", type=Path, help=f"{about}, to a .jsonl or .parquet file")
    least = "the least reward of a demonstration; by default orchestrator.eval.pass_reward, or 1"
    parser.add_argument("--min-reward", metavar="R", type=float, help=least)


def step_range(text: str) -> range:
    """`N`, or `FIRST:LAST` with both included, of which one may be left out."""
    first, colon, last = text.partition(":")
    try:
        steps = range(int(first or 0), int(last or sys.maxsize - 1) + 1) if colon else range(int(text), int(text) + 1)
    except ValueError:
        steps = range(0)
    if not steps:
        raise argparse.ArgumentTypeError(f"{text!r} names no step. Write one as 12, or a range as 10:20, 10: or :20.")
    return steps
