"""The `rl` commands that need environments."""
