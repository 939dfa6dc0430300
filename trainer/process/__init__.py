"""The launcher and its ranks."""
