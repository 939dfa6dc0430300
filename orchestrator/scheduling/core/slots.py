"""Open groups, and the slots that their rollouts run in. A slot belongs to a rollout, never to a group."""

import math
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from contracts.config.scheduling import LaneConfig
from orchestrator.scheduling.core.events import StartRollout, Ticket
from orchestrator.scheduling.core.journal import Place

_TIMER_SLACK_S = 0.05  # starts that a late timer missed are made up for, or a high rate could never be reached


@dataclass(slots=True)
class OpenGroup:
    """A group that is not scored yet. A rollout that is neither queued nor running has ended."""

    ticket: Ticket
    place: Place | None  # None in an evaluation
    queued: list[int]  # the last starts first
    running: set[int] = field(default_factory=set)
    failures: Counter[int] | None = None

    @property
    def whole(self) -> bool:
        return not self.queued and not self.running


class Gate:
    """One environment's limits, and its use of slots."""

    def __init__(self, config: LaneConfig) -> None:
        self.cap = config.max_inflight_rollouts or math.inf
        self.interval_s = 1 / (config.max_rollouts_per_s or math.inf)
        self.inflight = 0
        self.opens_at_s = -math.inf
        self.started = 0
        self._ends_less_starts_s = 0.0

    def admits(self, now_s: float) -> bool:
        return self.inflight < self.cap and self.opens_at_s <= now_s

    def enter(self, now_s: float) -> None:
        self.inflight += 1
        self.started += 1
        self._ends_less_starts_s -= now_s
        if self.interval_s:
            late = now_s - self.opens_at_s <= _TIMER_SLACK_S
            self.opens_at_s = (self.opens_at_s if late else now_s) + self.interval_s

    def leave(self, now_s: float) -> None:
        self.inflight -= 1
        self._ends_less_starts_s += now_s

    def slot_seconds(self, now_s: float) -> float:
        return self._ends_less_starts_s + self.inflight * now_s


class Slots:
    def __init__(self, count: int, gates: dict[str, Gate]) -> None:
        self.count = count
        self.inflight = 0
        self.gates = gates
        # The groups that have queued rollouts, by environment: first those of evaluations, then those of training.
        self._queues: tuple[dict[str, OrderedDict[int, OpenGroup]], ...] = ({}, {})

    def waiting_envs(self) -> list[str]:
        return [*self._queues[0], *self._queues[1]]

    def enqueue(self, group: OpenGroup) -> None:
        ticket = group.ticket
        self._queues[ticket.evaluation is None].setdefault(ticket.env, OrderedDict())[ticket.group_id] = group

    def start_queued(self, now_s: float) -> StartRollout | None:
        """Give a free slot to the first queued rollout whose environment admits it."""
        for queues in self._queues:
            for env, queue in queues.items():
                if self.gates[env].admits(now_s):
                    return self._start(next(iter(queue.values())), now_s)
        return None

    def release(self, group: OpenGroup, index: int, now_s: float) -> None:
        group.running.remove(index)
        self.gates[group.ticket.env].leave(now_s)
        self.inflight -= 1

    def cancel(self, group: OpenGroup, now_s: float) -> None:
        for index in list(group.running):
            self.release(group, index, now_s)
        if group.queued:
            self._dequeue(group.ticket)

    def _start(self, group: OpenGroup, now_s: float) -> StartRollout:
        index = group.queued.pop()
        if not group.queued:
            self._dequeue(group.ticket)
        group.running.add(index)
        self.gates[group.ticket.env].enter(now_s)
        self.inflight += 1
        return StartRollout(group.ticket, index)

    def _dequeue(self, ticket: Ticket) -> None:
        queues = self._queues[ticket.evaluation is None]
        del queues[ticket.env][ticket.group_id]
        if not queues[ticket.env]:
            del queues[ticket.env]
