"""The front door: the `rl` command, and the supervisor behind `rl train`."""
