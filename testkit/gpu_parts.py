"""The parts of `scripts/gpu_checks.py`, which runs before anything is installed: the standard library only."""

import os
import re
import signal
import subprocess
from contextlib import suppress

from testkit import ROOT


def gpu_test_files() -> list[str]:
    """Only these are imported, so that the other tests' packages need not be installed."""
    found = (path for path in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.gpu|\bDEVICES\b", path.read_text()))
    return sorted(path.relative_to(ROOT).as_posix() for path in found)


def parts(device: str) -> dict[str, list[str]]:
    """Python's arguments for each, the most valuable first."""
    rehearsing = device == "cpu"
    pytest = ["-m", "pytest", "-m", "gpu", "-q", "-rfEs", "--durations=5", *["--rehearse"] * rehearsing]
    files = gpu_test_files()
    trainer = [name for name in files if name.startswith("tests/trainer/")]
    # The trainer's tests spend their time compiling, which several cores can share. A server takes the GPU's memory.
    workers = min((os.cpu_count() or 1) // 4, 4)
    return {
        "train": ["-m", "scripts.on_gpu.learning", device],
        "test-trainer": [*pytest, f"-n{workers}", "--dist=load", *trainer],
        "test-server": [*pytest, "-n0", *(name for name in files if name not in trainer)],
        "fit": ["-m", "scripts.on_gpu.memory", device],
        **{
            f"bench-{name}": ["-m", "scripts.on_gpu.speed", device, name]
            for name in ("groups", "server", "turns", "unshared")
        },
    }


def run_part(command: list[str], variables: dict[str, str], limit_s: float) -> str | None:
    """What went wrong, if anything did."""
    process = subprocess.Popen(command, cwd=ROOT, env=variables, start_new_session=True)
    try:
        return f"failed with exit code {code}" if (code := process.wait(limit_s)) else None
    except subprocess.TimeoutExpired:
        return "failed: it ran out of time (see --limit-s)"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
