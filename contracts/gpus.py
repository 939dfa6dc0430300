"""The GPUs that this process may use, found without importing torch."""

import os
import subprocess
from itertools import takewhile

_QUERY_TIMEOUT_S = 60


def visible_gpus() -> list[str]:
    """Their names as `CUDA_VISIBLE_DEVICES` takes them."""
    command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        present = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_QUERY_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError):
        return []
    indices = present.stdout.split()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return indices
    # CUDA reads the list up to the first entry that names no device, such as -1.
    names = (name.strip() for name in chosen.split(","))
    return list(takewhile(lambda name: name in indices or name.startswith(("GPU-", "MIG-")), names))
