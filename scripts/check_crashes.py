"""Crashes a run before and after every write, sync and rename of its folder, and recovers from each outcome.

    uv run python -m scripts.check_crashes [--jobs N]

The tests do the same for a sample of the outcomes.
"""

import argparse
import contextlib
import io
import multiprocessing
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import transformers
from loguru import logger

from testkit.store.recovery import CrashTrial
from testkit.store.rehearsal import build_micro_model

_trial: CrashTrial  # forked workers inherit it


def main() -> int:
    global _trial
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="recoveries at a time")
    jobs = parser.parse_args().jobs
    logger.remove()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        _trial = CrashTrial(Path(scratch).resolve(), build_micro_model(Path(scratch, "model")))
        outcomes = len(_trial.disk.crashes)
        with multiprocessing.get_context("fork").Pool(jobs) as pool:
            recovered = sum(pool.imap_unordered(_recovers, range(outcomes)))
    print(f"{_trial.disk.points} crash points, {outcomes} distinct outcomes, {recovered} recovered")
    return recovered < outcomes


def _recovers(index: int) -> bool:
    crash = _trial.disk.crashes[index]
    try:
        _trial.recover(crash)
    except Exception:
        print(f"outcome {index}, {crash.point}:\n{traceback.format_exc()}", file=sys.stderr)
        return False
    return True


if __name__ == "__main__":
    sys.exit(main())
