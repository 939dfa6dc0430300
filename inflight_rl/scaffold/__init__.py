"""Files to start from: the config of `rl init`, and the package of `rl new-env`."""
