"""`rl plan`: the real scheduler, on virtual time."""
