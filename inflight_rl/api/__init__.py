"""`train` and `evaluate`, for scripts and notebooks."""
