"""Environments written for NeMo Gym."""
