"""A virtual environment for each peer, so that it runs with its own dependencies and none of ours."""

import fcntl
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

from scripts.benchmarks.launching import environment
from testkit import ROOT
from testkit.installing import run_uv

PEERS = ROOT / ".venv-peers"


def peer_python(name: str, *requirements: str) -> Path:
    """The Python of `.venv-peers/NAME`, which is built anew whenever `requirements` change."""
    PEERS.mkdir(exist_ok=True)
    venv, recipe = PEERS / name, "\n".join(requirements)
    python, stamp = venv / "bin" / "python", venv / "recipe"
    with (PEERS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (python.exists() and stamp.exists() and stamp.read_text() == recipe):
            print(f"Installing {', '.join(requirements)} into {venv}", file=sys.stderr)
            shutil.rmtree(venv, ignore_errors=True)
            run_uv("venv", "--no-project", "--python", sys.executable, venv)
            run_uv("pip", "install", "--python", python, "--compile-bytecode", *requirements)
            stamp.write_text(recipe)
    return python


def trl_python(*more: str) -> tuple[Path, dict[str, str]]:
    """With its variables. It gets the allocator's settings that our own processes give themselves."""
    pinned = (f"{name}=={version(name)}" for name in ("trl", "torch", "transformers"))
    clients = "aiohttp", "requests"  # of its asynchronous trainer
    python = peer_python("trl-and-more" if more else "trl", *pinned, *clients, *more)
    allocator = {"THP_MEM_ALLOC_ENABLE": "1", "MALLOC_TRIM_THRESHOLD_": str(2**36), "MALLOC_MMAP_MAX_": "0"}
    return python, environment(**allocator, TRANSFORMERS_VERBOSITY="error", TRL_EXPERIMENTAL_SILENCE="1")
