"""From an optimizer step to the first rollout on its weights, beside writing and reading the same bytes."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from scripts.benchmarks.launching import Training
from scripts.benchmarks.race.arms import config_for
from testkit.figure import Figure
from testkit.race.task import Race

REPEATS = 3
STEPS = 3


def run() -> list[Figure]:
    ours, peer, unsynced = zip(*map(_repeat, range(REPEATS)), strict=True)
    ratios = [own / theirs for own, theirs in zip(ours, peer, strict=True)]
    seconds = {"our_s": ours, "peer_s": peer, "peer_without_fsync_s": unsynced}
    details = {name: round(statistics.median(values), 2) for name, values in seconds.items()}
    return [Figure("weights: optimizer step to serving, over writing and reading", ratios, 1.5, True, details)]


def _repeat(seed: int) -> list[float]:
    """The run is synchronous, so a step's first rollout starts as soon as the weights before it are served."""
    config = config_for(Race(steps=STEPS + 1, threshold=1, lr=1e-5, batch_size=16, seed=seed), max_staleness=0)
    with tempfile.TemporaryDirectory() as folder:
        with Training(Path(folder), config) as training:
            served = [min(rollout.started_at for rollout in training.rollouts(step + 2)) for step in range(STEPS)]
        rows, weights = training.folder.metrics.read("trainer")[0], training.folder.weights
        ours = [time - rows[step]["time"] for step, time in enumerate(served, 1)]
        content = bytearray((weights.folder(weights.newest()) / "model.safetensors").read_bytes())
        peer, unsynced = zip(*(_write_and_read(Path(folder, f"copy-{n}"), content) for n in range(STEPS)), strict=True)
    for name, seconds in {"step to serving": ours, "write, fsync and read": peer}.items():
        print(f"{name}:", *(f"{each:.2f} s" for each in seconds), file=sys.stderr, flush=True)
    return [statistics.median(seconds) for seconds in (ours, peer, unsynced)]


def _write_and_read(path: Path, content: bytearray) -> tuple[float, float]:
    """Seconds with the fsync, which published weights get too, and without. It reads into memory that is in use."""
    started = time.perf_counter()
    with path.open("wb") as file:
        file.write(content)
        written = time.perf_counter()
        os.fsync(file.fileno())
        syncing_s = time.perf_counter() - written
    with path.open("rb") as source:
        source.readinto(content)
    seconds = time.perf_counter() - started
    return seconds, seconds - syncing_s
