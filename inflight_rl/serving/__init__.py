"""Inference for a command that trains nothing: `rl eval` and `rl check`."""
