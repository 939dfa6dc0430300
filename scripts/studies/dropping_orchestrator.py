"""`orchestrator CONFIG`, with the scheduler replaced by one that drops stale groups. Its runs can't be resumed."""

from collections.abc import Sequence
from typing import Any

import msgspec

from inflight_common.errors import RunError
from orchestrator.__main__ import main
from orchestrator.scheduling import resuming
from orchestrator.scheduling.core import events
from orchestrator.scheduling.core.journal import FORMAT, Entry
from orchestrator.scheduling.core.lane import LaneSpec, SchedulingPolicy
from orchestrator.scheduling.core.scheduler import Scheduler
from scripts.benchmarks.drop_stale import DropStale

_EMPTY_RECORD = events.Record(msgspec.msgpack.encode(Entry(FORMAT)))  # a scored group is stored only with a record


class DroppingScheduler(Scheduler):
    def __init__(self, policy: SchedulingPolicy, lanes: Sequence[LaneSpec], **others: Any) -> None:
        super().__init__(policy, lanes, **others)
        self._dropping = DropStale(policy.config, lanes, others["seed"])

    def handle(self, event: events.Event, now_s: float) -> list[events.Decision]:
        if isinstance(event, events.RolloutsFailed | events.ExampleUnusable | events.EvalRequested):
            raise RunError(f"this scheduler handles neither failures nor evaluations, and got {event}.")
        self._serving |= isinstance(event, events.VersionServed)
        decisions = self._dropping.handle(event, now_s) if self._serving else []
        return [_EMPTY_RECORD, *decisions] if isinstance(event, events.GroupScored) else decisions

    @property
    def sealed_step(self) -> int:
        return self._dropping.sealed

    def held_groups(self) -> set[int]:
        return set(self._dropping.batch)


if __name__ == "__main__":
    resuming.Scheduler = DroppingScheduler
    main()
