"""`rl worker --join URL`."""
