"""The share that a mean leaves out. It is computed from the counts, which older runs have too."""

from collections.abc import Mapping
from typing import Any

DROPPED = ("replaced", "filtered", "skipped", "evictions")  # the ways in which a group leaves untrained


def left_out_of_batches(*figures: Mapping[str, Any]) -> float:
    """Of groups, over some steps' figures: the run's, or one environment's."""
    dropped = sum(each.get(key, 0) for each in figures for key in DROPPED)
    return float(dropped and dropped / (dropped + sum(each.get("groups", 0) for each in figures)))


def percent(share: float) -> str:
    """Rounding never turns some into none, nor most into all."""
    return "under 1%" if 0 < share < 0.01 else f"{min(share, 0.99) if share < 1 else 1:.0%}"
