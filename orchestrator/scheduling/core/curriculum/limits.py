"""Keeps adapted shares within their floors and ceilings."""

from bisect import bisect_left
from collections.abc import Sequence

_LEAST_WEIGHT = 1e-9  # of the largest, so that those at 0 share what the ceilings leave over


def limited_shares(
    prior: Sequence[float], weights: Sequence[float], limits: Sequence[tuple[float, float]]
) -> list[float]:
    """Each is its `prior` times a factor that follows its weight, within its `limits`. They add up to 1."""
    relative = [max(weight / max(weights), _LEAST_WEIGHT) for weight in weights]

    def shares(scale: float) -> list[float]:
        each = zip(prior, relative, limits, strict=True)
        return [share * min(max(scale * weight, floor), ceiling) for share, weight, (floor, ceiling) in each]

    # Their sum rises in straight pieces, between the scales at which one of them meets a limit.
    corners = sorted(limit / weight for weight, pair in zip(relative, limits, strict=True) for limit in pair)
    index = bisect_left(corners, 1.0, lo=1, hi=len(corners) - 1, key=lambda scale: sum(shares(scale)))
    low, high = corners[index - 1 : index + 1]
    below, above = sum(shares(low)), sum(shares(high))
    return shares(low + (high - low) * (1 - below) / (above - below) if above > below else low)
