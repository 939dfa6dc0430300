"""What the commands that read a run folder share."""

import argparse
import re
import sys
from pathlib import Path

import msgspec

# JSON may hold these unescaped, but a terminal would act on them, or a reader take them for the end of a line.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")


def run_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"rl {command}", description=description)
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's output_dir")
    return parser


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


def json_line(value: object) -> bytes:
    line = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", msgspec.json.encode(value).decode())
    return f"{line}\n".encode()


def print_json(value: object) -> None:
    sys.stdout.buffer.write(json_line(value))
