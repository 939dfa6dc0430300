"""Oldest first, but only while every group left behind still fits by its last legal step. So none is ever evicted."""

from orchestrator.scheduling.core.journal import Place
from orchestrator.scheduling.core.lane import Lane
from orchestrator.scheduling.policies import SchedulingPolicy


class Reserve(SchedulingPolicy):
    def may_pick(self, lane: Lane, place: Place) -> bool:
        """Keeps this true: for each step s, the groups whose last legal step is at most s fit the quotas up to s.

        Opening a group keeps it too, since a new group is legal in every frozen step, or `has_room_at` its version.
        """
        free_places = -1
        expiring = lane.sealed_step - self.config.max_staleness  # legal in no step after this one
        for older, quota in zip(range(expiring, place.version or 0), lane.state.quotas, strict=False):
            free_places += quota - lane.opened_at[older]
            if free_places < 0:
                return False
        return True
