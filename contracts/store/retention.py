"""What `[keep]` lets go. Rules only: each folder's one writer does the deleting."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from contracts.config.keep import KeepConfig, Kept


def beyond(kept: Kept, numbers: Sequence[int]) -> Sequence[int]:
    """All but the newest of `numbers`, which rise."""
    return [] if kept == "all" else numbers[:-kept]


def expired_checkpoints(keep: KeepConfig, steps: Sequence[int]) -> list[int]:
    every = keep.checkpoint_every
    return [step for step in beyond(keep.checkpoints, steps) if not every or step % every]


def first_replayed(keep: KeepConfig, checkpoints: Sequence[int]) -> int:
    """The oldest batch that a resume may read: it may have to fall back to any of the newest checkpoints.

    Those that stay for `checkpoint_every` are not fallen back to, or no batch could ever go.
    """
    if keep.checkpoints == "all":
        return min(checkpoints, default=0)
    # Until there are that many, the oldest state to fall back to is the base model.
    return checkpoints[-keep.checkpoints] if len(checkpoints) >= keep.checkpoints else 0


def best_versions(count: int, rewards: Mapping[int, Mapping[str, float]]) -> list[int]:
    """The best trained versions, best first, from each evaluation's reward by environment. The newer wins a tie.

    An environment whose examples all failed has no reward, and leaving it out must not lift a mean above the others.
    """
    ranks = {version: (len(each), fmean(each.values()), version) for version, each in rewards.items() if each}
    return sorted(ranks.keys() - {0}, key=ranks.__getitem__, reverse=True)[:count]
