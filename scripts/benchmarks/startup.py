"""From `rl train` to the first rollout and the first step, beside a script that imports torch and loads the model."""

import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from scripts.benchmarks.launching import Training, environment
from scripts.benchmarks.race.arms import config_for
from testkit import ROOT
from testkit.figure import Figure
from testkit.race.task import MODEL, Race

REPEATS = 3
_PEER = f"""
import time, torch, transformers
transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.float32)
print(time.time())
"""


class Times(NamedTuple):
    """Seconds since the command."""

    rollout_s: float
    step_s: float  # until its weights are published: delaying the trainer would bring only the rollout forward


def run() -> list[Figure]:
    quickstart = tomllib.loads((ROOT / "configs" / "quickstart.toml").read_text())
    del quickstart["orchestrator"]["eval"]  # its rollouts would come first, and are in no batch
    configs = {
        "one plain environment": config_for(Race(steps=10, threshold=1, lr=1e-5), max_staleness=1),
        "two verifiers environments": quickstart,
    }
    _peer_s()  # brings the libraries and the model into the page cache
    peer: list[float] = []
    ours: dict[str, list[Times]] = {name: [] for name in configs}
    for _ in range(REPEATS):
        peer.append(_peer_s())
        print(f"importing and loading: {peer[-1]:.2f} s", file=sys.stderr, flush=True)
        for name, config in configs.items():
            ours[name].append(times := _times(config))
            print(f"{name}: rollout {times.rollout_s:.2f} s, step {times.step_s:.2f} s", file=sys.stderr, flush=True)
    return [
        Figure(
            f"startup: first rollout with {name}, over importing and loading",
            [own.rollout_s / theirs for own, theirs in zip(repeats, peer, strict=True)],
            1.5,
            at_most=True,
            details={
                "our_s": round(statistics.median(own.rollout_s for own in repeats), 2),
                "first_step_s": round(statistics.median(own.step_s for own in repeats), 2),
                "peer_s": round(statistics.median(peer), 2),
            },
        )
        for name, repeats in ours.items()
    ]


def _peer_s() -> float:
    started = time.time()
    return float(subprocess.check_output([sys.executable, "-c", _PEER], env=environment())) - started


def _times(config: dict[str, Any]) -> Times:
    with tempfile.TemporaryDirectory() as folder, Training(Path(folder), config) as training:
        step_s = training.seconds_until(training.folder.weights.folder(1).exists)
        ended = min(rollout.started_at + rollout.duration_s for rollout in training.rollouts(1))
        return Times(ended - training.started, step_s)
