"""Keeps rollouts running, scores groups, and writes batches for the trainer."""
