"""Kills and freezes a real run's processes at random, edits its files, and audits it. Exits 1 on any violation.

The seed decides the faults, their order and the pauses between them. Where each one lands is up to the machine.
"""

import argparse
import math
import os
import shutil
import sys
import tempfile
import time
from itertools import takewhile
from pathlib import Path

from testkit import ROOT
from testkit.chaos.deck import deal
from testkit.chaos.faults import Chaos
from testkit.tiny_model import build_tiny_model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--slow-at-once", type=int, default=5, help="faults of the trainer or server in one burst")
    parser.add_argument("--seconds", type=float, default=math.inf, help="after this long, go on to the last steps")
    arguments = parser.parse_args()
    os.chdir(ROOT)  # the environment is found from there
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    scratch, started = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()

    def say(line: str) -> None:
        print(f"{time.monotonic() - started:5.0f} s  {line}", flush=True)

    say(f"working in {scratch}")
    chaos = Chaos(scratch, build_tiny_model(scratch / "model"), arguments.seed, arguments.ranks, say)
    *bursts, last = deal(arguments.faults, chaos.rng, arguments.slow_at_once)
    chaos.run(takewhile(lambda _: time.monotonic() - started < arguments.seconds, bursts), last)
    figures, violations = dict(chaos.tally), chaos.violations
    if chaos.finished:
        audit = chaos.audit()
        figures, violations = figures | audit.coverage(), violations + audit.violations()
    for name, value in {**figures, "violations": len(violations)}.items():
        say(f"{name}: {value}")
    for violation in violations:
        say(violation)
    if not violations:
        shutil.rmtree(scratch)
    return int(bool(violations))


if __name__ == "__main__":
    sys.exit(main())
