"""Tells a trainer that is still saving from one that is stuck, on any host that sees the run folder."""

from contextlib import suppress
from pathlib import Path


def unfinished_bytes(run: Path) -> int:
    """Of the weights and checkpoints that are being written. It changes for as long as a save gets on."""
    total = 0
    with suppress(OSError):  # a folder that is committed meanwhile is progress too
        for kind in ("weights", "checkpoints"):
            for path in (run / kind).glob(".staging-*/*"):
                total += path.stat().st_size
    return total
