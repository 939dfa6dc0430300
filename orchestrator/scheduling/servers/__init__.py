"""The inference servers: which are healthy, which weights they serve, and which gets the next rollout."""
