"""From `rl train` to the end of the first rollout, beside a script that imports torch and loads the model."""

import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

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


def run() -> list[Figure]:
    quickstart = tomllib.loads((ROOT / "configs" / "quickstart.toml").read_text())
    del quickstart["orchestrator"]["eval"]  # its rollouts would come first, and are in no batch
    configs = {
        "one plain environment": config_for(Race(steps=10, threshold=1, lr=1e-5), max_staleness=1),
        "two verifiers environments": quickstart,
    }
    _peer_s()  # brings the libraries and the model into the page cache
    peer: list[float] = []
    ours: dict[str, list[float]] = {name: [] for name in configs}
    for _ in range(REPEATS):
        peer.append(_peer_s())
        print(f"importing and loading: {peer[-1]:.2f} s", file=sys.stderr, flush=True)
        for name, config in configs.items():
            ours[name].append(_first_rollout_s(config))
            print(f"first rollout with {name}: {ours[name][-1]:.2f} s", file=sys.stderr, flush=True)
    return [
        Figure(
            f"startup: first rollout with {name}, over importing and loading",
            [own / theirs for own, theirs in zip(seconds, peer, strict=True)],
            1.5,
            at_most=True,
            details={"our_s": round(statistics.median(seconds), 2), "peer_s": round(statistics.median(peer), 2)},
        )
        for name, seconds in ours.items()
    ]


def _peer_s() -> float:
    started = time.time()
    return float(subprocess.check_output([sys.executable, "-c", _PEER], env=environment())) - started


def _first_rollout_s(config: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as folder, Training(Path(folder), config) as training:
        return min(rollout.started_at + rollout.duration_s for rollout in training.rollouts(1)) - training.started
