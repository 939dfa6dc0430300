"""Runs the parts of a run, and ends every process that they started."""
