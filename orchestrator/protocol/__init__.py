"""All that the scheduler's process and a worker know of each other."""
