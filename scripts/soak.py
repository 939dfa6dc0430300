"""Trains the tiny model for many steps with real processes, and checks that nothing grows with them.

    uv run scripts/soak.py [--steps 2000]

Every batch is kept, as by default, so that whatever reads them all shows. Exits with 1 if a figure is not flat.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from contracts.store.folder import RunFolder
from inflight_common.runtime.waiting import Wait
from testkit.runs import Part, write_config
from testkit.tiny_model import build_tiny_model

EARLY_STEP = 20
WINDOWS = 20
POLL_S = 0.05
# How much a late figure may exceed an early one and still be flat.
TIME_RATIO = 1.25
MEMORY_RATIO = 1.05
MORE_FILES = 4

Row = tuple[str, float, float, float | None]  # a figure's name, early and late, and the most that it may be late


@dataclass
class Sample:
    """The run's processes at one step. Memory and files are by role."""

    step: int
    wall_s: float = field(default_factory=time.monotonic)
    cpu_s: float = 0.0
    memory_mib: Counter[str] = field(default_factory=Counter)
    files: Counter[str] = field(default_factory=Counter)
    pids: set[int] = field(default_factory=set)


def sample(run: Part, folder: RunFolder, step: int) -> Sample:
    found, top = Sample(step), psutil.Process(run.process.pid)
    roles = {process.pid: process.role for process in folder.processes.alive()}
    for process in [top, *top.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            role = roles.get(process.pid, "others")
            found.cpu_s += sum(process.cpu_times()[:2])
            found.memory_mib[role] += process.memory_info().rss // 2**20
            found.files[role] += process.num_fds()
    found.pids = set(roles)
    return found


def sample_at(step: int, run: Part, folder: RunFolder) -> Sample:
    def reached() -> bool:
        return folder.weights.newest() >= step or run.process.poll() is not None

    Wait(f"step {step}", 600, "").block_until(reached, POLL_S)
    if (newest := folder.weights.newest()) < step:
        sys.exit(run.output)
    return sample(run, folder, newest)


def soak(config: Path, folder: RunFolder, steps: int) -> list[Sample]:
    # A few steps more, so that the last sample finds every process still at work.
    with Part("rl", config, "--max_steps", steps + EARLY_STEP) as run:
        samples = []
        for window in range(1, WINDOWS + 1):
            samples.append(last := sample_at(steps * window // WINDOWS, run, folder))
            progress = f"step {last.step} after {last.wall_s - samples[0].wall_s:.0f} s: {last.cpu_s:.0f} CPU s"
            print(f"{progress}, {last.memory_mib.total()} MiB, {last.files.total()} files", file=sys.stderr)
        run.finish()
    if samples[0].pids != samples[-1].pids:
        sys.exit(f"a process was restarted, which would hide what grew in it:\n{run.output}")
    return samples


def resume(config: Path, folder: RunFolder) -> tuple[float, float]:
    """Seconds, and CPU seconds, from the command to the next step's weights."""
    step, started = folder.weights.newest() + 1, time.monotonic()
    with Part("rl", config, "--output_dir", folder.path, "--max_steps", step + 10) as run:
        reached = sample_at(step, run, folder)
        run.finish()
    return reached.wall_s - started, reached.cpu_s


def compare_ends(samples: Sequence[Sample]) -> Iterator[Row]:
    """Medians over the first and the last quarter of the run."""
    quarter = WINDOWS // 4
    ends = (samples[: quarter + 1], samples[-quarter - 1 :])
    for name, clock in (("ms a step", "wall_s"), ("CPU ms a step", "cpu_s")):
        early, late = (
            median(1000 * (getattr(b, clock) - getattr(a, clock)) / (b.step - a.step) for a, b in pairwise(end))
            for end in ends
        )
        yield name, early, late, early * TIME_RATIO if clock == "cpu_s" else None  # others' load is in the wall's
    for role in sorted(samples[0].files):
        early, late = (median(each.memory_mib[role] for each in end) for end in ends)
        yield f"MiB, {role}", early, late, early * MEMORY_RATIO
        early, late = (median(each.files[role] for each in end) for end in ends)
        yield f"open files, {role}", early, late, early + MORE_FILES


def compare_resumes(config: Path, short: RunFolder, long: RunFolder, count: int) -> Iterator[Row]:
    timings = [(resume(config, short), resume(config, long)) for _ in range(count)]  # by turns, to meet the same load
    for index, name in enumerate(("s to resume", "CPU s to resume")):
        early, late = (median(pair[side][index] for pair in timings) for side in (0, 1))
        yield name, early, late, early * TIME_RATIO if index else None


def measure(scratch: Path, steps: int, resumes: int) -> Iterator[Row]:
    orchestrator = {
        "batch_size": 2,
        "rollouts_per_example": 2,
        "sampling": {"max_tokens": 2},
        "env": [{"id": "testkit.envs.thinker"}],  # no group is constant, so every step does the same work
        "eval": {"interval": 100, "num_examples": 2},
    }
    model = build_tiny_model(scratch / "model")
    config = write_config(scratch, model, max_steps=EARLY_STEP, orchestrator=orchestrator, trainer={"lr": 1e-5})
    long, short = RunFolder(scratch / "run"), RunFolder(scratch / "short")
    with Part("rl", config) as run:
        run.finish()
    shutil.copytree(long.path, short.path)
    yield from compare_ends(soak(config, long, steps))
    yield from compare_resumes(config, short, long, resumes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000, help="at least 400")
    parser.add_argument("--resumes", type=int, default=3, help="how often each of the two resumes is timed")
    flags = parser.parse_args()
    if flags.steps < WINDOWS * EARLY_STEP or flags.resumes < 1:
        parser.error("give at least 400 steps and one resume")
    any_grew = False
    print(f"{'':<26}{'early':>8}{'late':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        for name, early, late, most in measure(Path(scratch), flags.steps, flags.resumes):
            any_grew |= (grew := most is not None and late > most)
            print(f"{name:<26}{early:>8.1f}{late:>8.1f}{'  GROWS' if grew else ''}", flush=True)
    return int(any_grew)


if __name__ == "__main__":
    sys.exit(main())
