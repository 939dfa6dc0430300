"""Steps of 512 rollouts of 16,000 tokens pass through the log: the longest stall of the loop, and the size on disk."""

import statistics

from scripts.benchmarks.orchestration.rig import REPEATS, median_ms, rig
from testkit.figure import Figure

BATCH_SIZE = 512
TOKENS = 16_000
STEPS = 2  # the first is written while the second is collected
SLEEP_S = 2.0
_STALL_S = 0.1


def run() -> list[Figure]:
    with rig(tokens=TOKENS, batch_size=BATCH_SIZE) as sides:
        runs = [sides.ours(BATCH_SIZE, STEPS * BATCH_SIZE, SLEEP_S) for _ in range(REPEATS)]
        batches = sides.folder.batches
        sizes = [sum(file.stat().st_size for file in batches.folder(step).iterdir()) for step in batches.steps()]
    stalls_s = [max(each.lags_s) for each in runs]
    details = {
        "stall_ms": median_ms(stalls_s),
        "step_mb": round(statistics.median(sizes) / 1e6, 1),
        "disk_bytes_per_token": round(statistics.median(sizes) / (BATCH_SIZE * TOKENS), 2),
        "cpu_ms": median_ms([each.cpu_s for each in runs]),
        "orchestrator_cpu_ms": median_ms([each.orchestrator_cpu_s / each.rollouts for each in runs]),
    }
    return [Figure("long_rollouts/stall: the longest over 100 ms", [s / _STALL_S for s in stalls_s], 1, True, details)]
