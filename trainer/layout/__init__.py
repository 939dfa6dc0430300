"""From groups to micro-batches: which tokens are computed, where, and by which rank."""
