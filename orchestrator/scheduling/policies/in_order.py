"""Groups never swap places, so the seed fixes each step's examples."""

from orchestrator.scheduling.core.journal import Place
from orchestrator.scheduling.core.lane import Lane
from orchestrator.scheduling.policies import SchedulingPolicy


class InOrder(SchedulingPolicy):
    def rank(self, place: Place) -> int:
        return 0

    def may_pick(self, lane: Lane, place: Place) -> bool:
        return place.key == next(iter(lane.places))
