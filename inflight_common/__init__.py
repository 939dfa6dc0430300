"""Plumbing that our processes share. It knows nothing of configs, records or run folders."""
