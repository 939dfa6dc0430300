"""Train a tiny model of each family against the CPU build of vLLM: `uv run python -m scripts.check_vllm_families`."""

import sys
import tempfile
from pathlib import Path

from testkit.vllm_families import CASES, largest_gap


def main() -> None:
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            gap = largest_gap(name, Path(folder))
        print(f"{name}: vLLM's log-probabilities are within {gap:.1g} of the trainer's.", flush=True)
        if gap > case.tolerance:
            sys.exit(f"That is more than {case.tolerance:g}.")


if __name__ == "__main__":
    main()
