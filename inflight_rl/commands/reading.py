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


def print_json(value: object) -> None:
    line = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", msgspec.json.encode(value).decode())
    sys.stdout.buffer.write(f"{line}\n".encode())
