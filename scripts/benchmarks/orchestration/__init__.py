"""What the benchmarks of the orchestrator and its workers share. `rig.py` starts the other files as processes."""
