"""`rl new-env`, and the package that it writes."""
