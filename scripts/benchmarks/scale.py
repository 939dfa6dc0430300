"""8,192 rollouts in flight over 32 environments and 16 servers, beside the same with 512 in flight.

Rollouts end at the same rate in both, since a process that is woken less often pays more for each time.
"""

import statistics

from scripts.benchmarks.orchestration.rig import REPEATS, Measured, median_ms, percentile, rig
from scripts.benchmarks.orchestration.server import PROMPT_TOKENS
from testkit.figure import Figure

FEW, MANY = 512, 8192
ENVS = 32
TOKENS = 512
ROLLOUTS_PER_S = 512  # more, and the workers need over two cores
_LAG_S = 0.05
# Started all at once, 8,192 rollouts make every worker runnable, and on two cores the loop then waits for its turn.
_PACED = [word for number in range(ENVS) for word in (f"--orchestrator.env.{number}.max_rollouts_per_s", "32")]


def run() -> list[Figure]:
    with rig(envs=ENVS, servers=16, tokens=TOKENS, batch_size=1024) as sides:
        # The small runs come first, since a process keeps the memory that it has once needed.
        few = [sides.ours(FEW, 4 * FEW, FEW / ROLLOUTS_PER_S) for _ in range(REPEATS)]
        many = [sides.ours(MANY, MANY * 5 // 4, MANY / ROLLOUTS_PER_S, *_PACED) for _ in range(REPEATS)]
    pairs = list(zip(many, few, strict=True))
    costs = {
        "cpu_ms": median_ms([each.cpu_s for each in many]),
        "orchestrator_cpu_ms": median_ms([each.orchestrator_cpu_s / each.rollouts for each in many]),
        "cpu_ms_at_512": median_ms([each.cpu_s for each in few]),
        "slots_in_use": round(statistics.median(each.fullness for each in many), 3),
    }
    memory = {
        "bytes_per_token": round(statistics.median(map(_bytes_per_token, many))),
        "bytes_per_token_at_512": round(statistics.median(map(_bytes_per_token, few))),
    }
    lags_s = [percentile(each.lags_s, 0.99) for each in many]
    lags = {"p99_ms": median_ms(lags_s), "max_ms": median_ms([max(each.lags_s) for each in many])}
    lags["p99_ms_of_own_work"] = median_ms([percentile(each.own_lags_s, 0.99) for each in many])
    growths = [_bytes_per_token(large) / _bytes_per_token(small) for large, small in pairs]
    return [
        Figure("scale/cpu: at 8,192 over at 512", [a.cpu_s / b.cpu_s for a, b in pairs], 1.3, True, costs),
        Figure("scale/memory: for a token in flight, at 8,192 over at 512", growths, 1, True, memory),
        Figure("scale/lag: the 99th percentile over 50 ms", [lag_s / _LAG_S for lag_s in lags_s], 1, True, lags),
    ]


def _bytes_per_token(measured: Measured) -> float:
    return measured.grown_bytes / (measured.slots * (PROMPT_TOKENS + TOKENS))
