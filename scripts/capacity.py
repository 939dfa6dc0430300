"""How much one orchestrator can feed: `uv run scripts/capacity.py FIGURES`.

FIGURES holds the output of `scripts/benchmark.py --json scale long_rollouts`. Costs are measured there, rollouts'
durations are simulated by the planner, and the hardware is assumed: see the options.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

from inflight_rl.plan.advice import Adviser
from inflight_rl.plan.workloads import Workload, read_workloads
from scripts.benchmarks import long_rollouts, scale
from testkit import ROOT

_WORKLOADS = ROOT / "configs" / "workloads.toml"
_ASSUMED = {
    "tokens_per_s": (50, "sampled by one rollout"),
    "rollouts_per_gpu": (64, "at that speed"),
    "busy": (0.5, "the share of a core that may be used, so that refills stay quick"),
    "cores": (64, "of the orchestrator's host, which runs the workers too"),
    "memory_gb": (256, "of that host"),
    "disk_mb_per_s": (500, "written to the run folder"),
}


@dataclass(frozen=True)
class Cost:
    """Of a rollout: the line through what short and long ones were measured to cost."""

    short_ms: float
    long_ms: float

    def seconds(self, tokens: float) -> float:
        per_token_ms = max(0, self.long_ms - self.short_ms) / (long_rollouts.TOKENS - scale.TOKENS)
        return (self.short_ms + per_token_ms * max(0, tokens - scale.TOKENS)) / 1000


def rollout_s(name: str, workload: Workload) -> float:
    """Slot-seconds for each trained rollout, as `rl plan` simulates them."""
    outcome = Adviser(workload.scenario(name, seed=0)).predict()
    return outcome.slot_use * workload.slots * outcome.seconds_per_step / workload.batch_size


def most_in_flight(figures: dict[str, dict], duration_s: float, assumed: argparse.Namespace) -> dict[str, float]:
    """What each limit would allow, taken alone."""
    short, long = figures["scale/cpu"], figures["long_rollouts/stall"]
    tokens = duration_s * assumed.tokens_per_s
    own = Cost(short["orchestrator_cpu_ms"], long["orchestrator_cpu_ms"])
    workers = Cost(short["cpu_ms"] - own.short_ms, long["cpu_ms"] - own.long_ms)
    written_bytes = 2 * tokens * long["disk_bytes_per_token"]  # to the journal, then to the batch
    return {
        "the orchestrator's core": duration_s * assumed.busy / own.seconds(tokens),
        "the workers' cores": duration_s * assumed.busy * (assumed.cores - 1) / workers.seconds(tokens),
        "memory": assumed.memory_gb * 1e9 / (tokens * figures["scale/memory"]["bytes_per_token"]),
        "the disk": duration_s * assumed.disk_mb_per_s * 1e6 / written_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("figures", metavar="FIGURES", type=Path)
    parser.add_argument("--workloads", type=Path, default=_WORKLOADS, help="as for `rl plan`")
    for name, (default, meaning) in _ASSUMED.items():
        parser.add_argument(f"--{name}", type=float, default=default, help=meaning)
    assumed = parser.parse_args()
    if min(getattr(assumed, name) for name in _ASSUMED) <= 0:
        parser.error("every assumed number must be above 0.")
    try:
        rows = [json.loads(line) for line in assumed.figures.read_text().splitlines() if line.startswith("{")]
    except (OSError, ValueError) as error:
        parser.error(f"can't read {assumed.figures}: {error}")
    figures = {row["name"].partition(":")[0]: row for row in rows}
    if missing := {"scale/cpu", "scale/memory", "long_rollouts/stall"} - figures.keys():
        parser.error(f"there is no {min(missing)}. Save the output of scripts/benchmark.py --json scale long_rollouts.")

    durations_s = {name: rollout_s(name, workload) for name, workload in read_workloads(assumed.workloads).items()}
    durations_s["short answers"] = scale.TOKENS / assumed.tokens_per_s
    print("Assumed:", ", ".join(f"{name} = {getattr(assumed, name):g}" for name in _ASSUMED), end="\n\n")
    print("| workload | seconds a rollout | in flight | inference GPUs | binds first | next |")
    print("|---|--:|--:|--:|---|---|")
    for name, duration_s in durations_s.items():
        limits = sorted(most_in_flight(figures, duration_s, assumed).items(), key=lambda limit: limit[1])
        (first, most), (second, next_most) = limits[:2]
        gpus = _rough(most / assumed.rollouts_per_gpu)
        print(f"| {name} | {duration_s:.0f} | {_rough(most)} | {gpus} | {first} | {second}, at {_rough(next_most)} |")


def _rough(number: float) -> str:
    return f"{float(f'{number:.2g}'):,.0f}"


if __name__ == "__main__":
    main()
