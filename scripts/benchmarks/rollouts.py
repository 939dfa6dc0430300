"""What a rollout costs the orchestrator and its worker, beside a plain loop, and how soon a freed slot is refilled."""

from scripts.benchmarks.orchestration.rig import REPEATS, median_ms, percentile, rig
from testkit.figure import Figure

SLOTS = 1024
ROLLOUTS = 2048
SLEEP_S = 5.0  # on average, for 512 tokens
_REFILL_S = 0.005


def run() -> list[Figure]:
    ours, peers_s = [], []
    with rig() as sides:
        for _ in range(REPEATS):
            ours.append(sides.ours(SLOTS, ROLLOUTS, SLEEP_S, gauged=False))
            peers_s.append(sides.peer_cpu_s(SLOTS, ROLLOUTS, SLEEP_S, "aiohttp"))
        on_httpx_s = sides.peer_cpu_s(SLOTS, SLOTS, SLEEP_S, "httpx")  # the default transport, and the slower
    costs = {
        "cpu_ms": median_ms([each.cpu_s for each in ours]),
        "orchestrator_cpu_ms": median_ms([each.orchestrator_cpu_s / ROLLOUTS for each in ours]),
        "peer_cpu_ms": median_ms(peers_s),
        "peer_cpu_ms_on_httpx": median_ms([on_httpx_s]),
    }
    ratios = [peer_s / each.cpu_s for each, peer_s in zip(ours, peers_s, strict=True)]
    refills_s = [percentile(each.refills_s, 0.5) for each in ours]
    waits = {"median_ms": median_ms(refills_s), "p99_ms": median_ms([percentile(r.refills_s, 0.99) for r in ours])}
    return [
        Figure("rollouts/cpu: the peer's over ours", ratios, 3, details=costs),
        Figure("rollouts/refill: the median over 5 ms", [s / _REFILL_S for s in refills_s], 1, True, waits),
        Figure("rollouts/slots: the share in use", [each.fullness for each in ours], 0.97),
    ]
