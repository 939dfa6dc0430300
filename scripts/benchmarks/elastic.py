"""Rollouts a second before and after three servers join a run that had one. The servers only sleep."""

import tempfile
import time
from pathlib import Path

from scripts.benchmarks.orchestration.rig import REPEATS
from testkit.figure import Figure
from testkit.open_run import OpenRun, open_run

CALLS_AT_ONCE = 32  # on each server; others wait there
CALL_S = 0.5
_MEASURED_STEPS = 8
_SETTINGS = {"batch_size": 64, "rollouts_per_example": 8, "max_inflight_rollouts": 192, "max_staleness": 8}


def run() -> list[Figure]:
    rates = [_before_and_after() for _ in range(REPEATS)]
    details = {"rollouts_per_s": [round(sum(side) / REPEATS) for side in zip(*rates, strict=True)]}
    return [Figure("elastic: four servers over one", [after / before for before, after in rates], 3.5, details=details)]


def _before_and_after() -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch, open_run(Path(scratch), CALL_S, orchestrator=_SETTINGS) as running:
        running.join("sleeper", CALLS_AT_ONCE)
        before = _rate(running, _MEASURED_STEPS)
        for _ in range(3):
            running.join("sleeper", CALLS_AT_ONCE)
        running.until_said("has joined", 4)
        running.go_on(_MEASURED_STEPS)  # until the first server's queue has run out
        return before, _rate(running, 4 * _MEASURED_STEPS)


def _rate(running: OpenRun, steps: int) -> float:
    running.go_on(2)
    started = time.monotonic()
    running.go_on(steps)
    return steps * _SETTINGS["batch_size"] / (time.monotonic() - started)
