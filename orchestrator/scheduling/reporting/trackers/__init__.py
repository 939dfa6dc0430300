"""Trackers. Each runs in a process of its own and reads the run folder, so none can stop or slow training."""
