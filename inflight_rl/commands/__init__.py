"""One module for each command of `rl`."""
