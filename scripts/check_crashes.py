"""Crashes a run before and after every write, sync and rename of its folder, and recovers from each outcome.

    uv run python -m scripts.check_crashes [--part 1/3]

The tests do the same for a sample of the outcomes.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import traceback
from pathlib import Path

import transformers
from loguru import logger

from tests.support.store.recovery import CrashTrial
from tests.support.store.rehearsal import build_micro_model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--part", default="1/1", metavar="K/N", help="recover from every Nth outcome, from the Kth on")
    part, parts = map(int, parser.parse_args().part.split("/"))
    logger.remove()
    transformers.logging.disable_progress_bar()
    failed = 0
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        trial = CrashTrial(Path(scratch).resolve(), build_micro_model(Path(scratch, "model")))
        chosen = trial.disk.crashes[part - 1 :: parts]
        for crash in chosen:
            try:
                trial.recover(crash)
            except Exception:
                failed += 1
                print(f"after a {crash.point}:\n{traceback.format_exc()}", file=sys.stderr)
    outcomes = len(trial.disk.crashes)
    print(f"{trial.disk.points} crash points, {outcomes} distinct outcomes, {len(chosen)} tried, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
