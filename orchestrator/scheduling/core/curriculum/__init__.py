"""Spends rollouts where they teach: on the environments that are learning, and on the levels at their frontier."""
