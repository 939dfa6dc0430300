"""Environments written for verifiers 0.3."""
