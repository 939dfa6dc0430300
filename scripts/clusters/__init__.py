"""Runs on several hosts, staged on one Linux machine."""
