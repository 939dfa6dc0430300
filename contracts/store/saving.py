"""How much the trainer has saved, as any host that sees the run folder can tell."""

from contextlib import suppress
from pathlib import Path


def saved_bytes(run: Path, folders: str) -> int:
    """In the folders of weights and of checkpoints that match a pattern. The trainer may be at work in them."""
    total = 0
    for kind in ("weights", "checkpoints"):
        with suppress(OSError):
            for path in (run / kind).glob(f"{folders}/*"):
                with suppress(OSError):
                    total += path.stat().st_size
    return total


def unfinished_bytes(run: Path) -> int:
    """It changes for as long as a save gets on, which tells a trainer that is still saving from one that is stuck."""
    return saved_bytes(run, ".staging-*")
