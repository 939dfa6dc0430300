"""The parts of `scripts/gpu_checks.py` that are no tests. Each takes the device, and prints JSON lines."""
