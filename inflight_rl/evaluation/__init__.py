"""Evaluation with no trainer, for `rl eval` and `evaluate`."""
