"""Whose turn it is: deals whole groups to lanes so that, at fixed weights, none is ever a group away from its share.

This is Tijdeman's rule for the chairman assignment problem. Of the lanes that are owed enough not to overshoot, it
serves the one that would soonest be owed too much. Serving the lane that is owed most is simpler, but with many lanes
it lets one fall more than a group behind.
"""

import math
from collections.abc import Sequence

from contracts.config.weight import shares_at
from orchestrator.scheduling.core.curriculum.limits import limited_shares
from orchestrator.scheduling.core.curriculum.rules import Rule
from orchestrator.scheduling.core.lane import Lane

Shares = dict[Lane, float]  # each above 0


def shares(lanes: Sequence[Lane], step: int) -> Shares:
    """If the step was meant for other lanes, which have run out, the next mix that these have a part in comes early."""
    due = min((lane.schedule.first_positive(step) for lane in lanes), default=math.inf)
    if due == math.inf:
        return {}
    pairs = zip(lanes, shares_at([lane.schedule for lane in lanes], int(due)), strict=True)
    return {lane: share for lane, share in pairs if share}


def adapted(prior: Shares, rule: Rule[str], step: int) -> Shares:
    weights = rule({lane.name: lane.examples.course.history() for lane in prior}, step)
    limits = [lane.share_limits for lane in prior]
    moved = limited_shares(list(prior.values()), [weights[lane.name] for lane in prior], limits)
    return dict(zip(prior, moved, strict=True))


def next_lane(shares: Shares) -> Lane:
    margin = 1 / max(2 * len(shares) - 2, 1)

    def turn(lane: Lane) -> tuple[bool, float]:
        credit = lane.state.credit + shares[lane]
        # All may be ahead, while what they owe is due to a lane that has no share now.
        return (True, -credit) if credit < margin - 1e-9 else (False, (1 - margin - credit) / shares[lane])

    return min(shares, key=turn)


def charge(chosen: Lane, shares: Shares) -> None:
    for lane, share in shares.items():
        lane.state.credit += share
    chosen.state.credit -= 1
