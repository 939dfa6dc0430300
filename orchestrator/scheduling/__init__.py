"""Which rollout starts next, and which groups make a step. `scheduler.py` opens with the rules."""

from orchestrator.scheduling.lane import LaneSpec
from orchestrator.scheduling.scheduler import Scheduler

__all__ = ["LaneSpec", "Scheduler"]
