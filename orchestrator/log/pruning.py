"""Deletes what `[keep]` lets go and nothing needs any more."""

from collections.abc import Callable, Sequence

from contracts.config.keep import KeepConfig, Kept
from contracts.store import files
from contracts.store.folder import RunFolder


def expired_weights(versions: Sequence[int], keep: KeepConfig, needed: Callable[[int], bool]) -> list[int]:
    return [version for version in _beyond(keep.weights, versions) if not needed(version)]


def prune(folder: RunFolder, keep: KeepConfig, weights: Sequence[int]) -> None:
    for version in weights:
        files.remove_folder(folder.weights.folder(version))
    if keep.batches != "all":
        # The trainer replays every step after a checkpoint, and may have to fall back to the oldest one.
        replayed_after = min(files.numbered(folder.checkpoints), default=0)
        for step in _beyond(keep.batches, folder.batches.steps()):
            if step < replayed_after:
                files.remove_folder(folder.batches.folder(step))


def _beyond(kept: Kept, numbers: Sequence[int]) -> Sequence[int]:
    return [] if kept == "all" else numbers[:-kept]
