"""Whose turn it is: deals whole groups to lanes so that none is ever a whole group away from its share.

This is Tijdeman's rule for the chairman assignment problem. Of the lanes that are owed enough not to overshoot, it
serves the one that would soonest be owed too much. Serving the lane that is owed most is simpler, but with many lanes
it lets one fall more than a group behind.
"""

from collections.abc import Sequence

from orchestrator.scheduling.core.lane import Lane


def next_lane(lanes: Sequence[Lane]) -> Lane:
    total = sum(lane.weight for lane in lanes)
    margin = 1 / max(2 * len(lanes) - 2, 1)

    def turn(lane: Lane) -> tuple[bool, float]:
        credit = lane.state.credit + lane.weight / total
        return credit < margin - 1e-9, (1 - margin - credit) / lane.weight

    return min(lanes, key=turn)


def charge(chosen: Lane, lanes: Sequence[Lane]) -> None:
    total = sum(lane.weight for lane in lanes)
    for lane in lanes:
        lane.state.credit += lane.weight / total
    chosen.state.credit -= 1
