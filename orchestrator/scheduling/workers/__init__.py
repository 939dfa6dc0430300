"""The worker processes as the scheduler's process sees them."""
