"""`rl export`: the trainer's, which needs torch, and so gets a process of its own."""

import os
import sys

from inflight_common.runtime.process import python_command


def main(argv: list[str]) -> int:
    os.execv(sys.executable, python_command("trainer.export", *argv))
