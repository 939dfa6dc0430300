"""Run the GPU tests, then the GPU benchmarks: `python scripts/gpu_checks.py`. They need no network and no vLLM."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> int:
    argparse.ArgumentParser(description="Run the GPU tests, then the GPU benchmarks.").parse_args()
    import torch

    if not torch.cuda.is_available():  # every test would be skipped, and the script would seem to pass
        sys.exit(f"torch {torch.__version__} sees no GPU. Check nvidia-smi, and that torch is a CUDA build.")
    print(f"torch {torch.__version__}, {torch.cuda.device_count()} x {torch.cuda.get_device_name()}", flush=True)
    # Only these files are imported, so that the other tests' packages need not be installed.
    tests = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    benchmarks = [path.stem for path in sorted(ROOT.glob("scripts/benchmarks/gpu_*.py"))]
    commands = {"tests": ["-m", "pytest", "-m", "gpu", "-rs", *tests]}
    commands |= {name: ["scripts/benchmark.py", "--json", name] for name in benchmarks}
    search_path = [str(ROOT), str(ROOT / "envs"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(search_path)}
    codes = {
        name: subprocess.call([sys.executable, *words], cwd=ROOT, env=variables) for name, words in commands.items()
    }
    for name, code in codes.items():
        print(f"{name}: {f'failed with exit code {code}' if code else 'done'}")
    return int(any(codes.values()))


if __name__ == "__main__":
    sys.exit(main())
