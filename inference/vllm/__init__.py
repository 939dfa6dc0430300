"""Starts stock vLLM, in this virtual environment or another."""
