"""`rl fit`: whether a run fits its GPUs, and what to change if it does not."""
