"""Environments served by OpenEnv."""
