"""One module for each command of `rl`. Its `main` parses the arguments, calls one function, and prints.

A slow import waits until the arguments are parsed, so that `--help` answers at once.
"""
