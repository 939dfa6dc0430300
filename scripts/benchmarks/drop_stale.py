"""The usual design: keep every slot full, batch groups as they finish, and drop those that outlive the bound."""

import random
from collections import Counter
from collections.abc import Sequence

from contracts.config.scheduling import SchedulingConfig
from orchestrator.scheduling.core import events
from orchestrator.scheduling.core.lane import LaneSpec


class DropStale:
    def __init__(self, config: SchedulingConfig, lanes: Sequence[LaneSpec], seed: int) -> None:
        self._config, self._lanes = config, lanes
        self._random = random.Random(seed)
        self._open: dict[int, events.Ticket] = {}
        self._running = Counter[int]()
        self._queued: list[events.StartRollout] = []
        self.batch: list[int] = []
        self._opened = self._served = self.sealed = 0

    def handle(self, event: events.Event, now_s: float) -> list[events.Decision]:
        decisions: list[events.Decision] = []
        match event:
            case events.VersionServed(version):
                self._served = version
            case events.RolloutEnded(group_id):
                self._running[group_id] -= 1
                if not self._running[group_id] and all(each.ticket.group_id != group_id for each in self._queued):
                    decisions.append(events.ScoreGroup(self._open[group_id]))
            case events.GroupScored(group_id) if group_id in self._open:
                del self._open[group_id], self._running[group_id]
                self.batch.append(group_id)
                if len(self.batch) * self._config.rollouts_per_example == self._config.batch_size:
                    decisions += self._seal()
        while self._running.total() < self._config.slots and (self._queued or self._open_group()):
            decisions.append(start := self._queued.pop(0))
            self._running[start.ticket.group_id] += 1
        return decisions

    def _seal(self) -> list[events.Decision]:
        self.sealed += 1
        chunk, self.batch = events.WriteChunk(self.sealed, 0, tuple(self.batch)), []
        stale = [ticket for ticket in self._open.values() if self._is_stale(ticket.version)]
        for ticket in stale:
            del self._open[ticket.group_id], self._running[ticket.group_id]
        self._queued = [start for start in self._queued if start.ticket.group_id in self._open]
        return [chunk, events.SealStep(self.sealed, 1), *(events.DiscardGroup(each, "evicted") for each in stale)]

    def _open_group(self) -> bool:
        if self._is_stale(self._served):
            return False
        [lane] = self._random.choices(self._lanes, [lane.config.weight for lane in self._lanes])
        example, size = self._random.randrange(lane.examples), self._config.rollouts_per_example
        self._opened += 1
        ticket = self._open[self._opened] = events.Ticket(self._opened, lane.name, example, size, self._served)
        self._queued = [events.StartRollout(ticket, index) for index in range(size)]
        return True

    def _is_stale(self, version: int) -> bool:
        return self.sealed - version > self._config.max_staleness
