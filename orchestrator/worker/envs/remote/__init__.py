"""What the adapters share whose environments run in another process."""
