"""More groups open than steps will take. Those that finish first train, and those that outlive the bound are lost."""

from orchestrator.scheduling.core.journal import Place
from orchestrator.scheduling.core.lane import Lane
from orchestrator.scheduling.policies import SchedulingPolicy


class Oversample(SchedulingPolicy):
    @property
    def places_per_quota(self) -> float:
        return 1 + self.config.surplus_ratio

    def may_pick(self, lane: Lane, place: Place) -> bool:
        return True
