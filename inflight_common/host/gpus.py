"""The GPUs that this process may use, found without importing torch."""

import os
import subprocess
from itertools import takewhile

_QUERY_TIMEOUT_S = 60


def visible_gpus() -> list[str]:
    """Their names as `CUDA_VISIBLE_DEVICES` takes them."""
    indices = _query("index")
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not indices:
        return indices
    # CUDA reads the list up to the first entry that names no device, such as -1.
    names = (name.strip() for name in chosen.split(","))
    return list(takewhile(lambda name: name in indices or name.startswith(("GPU-", "MIG-")), names))


def gpu_memory_gib(name: str) -> float | None:
    """None where the driver does not tell, as for a slice of a GPU."""
    answer = _query("memory.total", f"--id={name}")
    return int(answer[0]) / 1024 if answer and answer[0].isdecimal() else None


def _query(field: str, *options: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader", *options]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_QUERY_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError):
        return []
    return answer.stdout.split()
