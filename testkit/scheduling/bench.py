"""A scheduler on a workbench: the test says what happens next."""

from contracts.config.scheduling import LaneConfig, SchedulingConfig
from orchestrator.scheduling.core.events import (
    DiscardGroup,
    GroupScored,
    Record,
    RolloutEnded,
    SealStep,
    StartRollout,
    Tick,
    VersionServed,
    WakeAt,
    WriteChunk,
)
from orchestrator.scheduling.core.journal import merge
from orchestrator.scheduling.core.lane import LaneSpec
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.policies import scheduling_policy


def lane(name="a", examples=1000, **keys):
    return LaneSpec(name, examples, LaneConfig(**keys))


class Bench:
    def __init__(self, *lanes, max_steps=None, seed=0, **keys):
        self.config = SchedulingConfig(**{"rollouts_per_example": 2, "max_inflight_rollouts": 1000, **keys})
        self.lanes, self.max_steps, self.seed = list(lanes or [lane()]), max_steps, seed
        self.scheduler = Scheduler(scheduling_policy(self.config), self.lanes, seed=seed, max_steps=max_steps)
        self._stored, self._recorded = [], 0  # a snapshot, and the decisions that came before it
        self.decisions, self.tickets, self.open, self.now_s = [], {}, {}, 0.0
        self.steps = {}  # tickets by step
        self.send(VersionServed(0))

    def send(self, event):
        decisions = self.scheduler.handle(event, self.now_s)
        self.decisions += decisions
        for decision in decisions:
            match decision:
                case StartRollout(ticket):
                    self.open[ticket.group_id] = self.tickets[ticket.group_id] = ticket
                case DiscardGroup(ticket):
                    self.open.pop(ticket.group_id, None)
                case WriteChunk(step, _, group_ids):
                    self.steps.setdefault(step, []).extend(self.tickets[each] for each in group_ids)
        return decisions + self.send(Tick()) if WakeAt(self.now_s) in decisions else decisions

    def finish(self, group_id, rewards=(0.0, 1.0), tokens=10):
        for index in range(self.open.pop(group_id).size):
            self.send(RolloutEnded(group_id, index))
        return self.send(GroupScored(group_id, rewards, tokens))

    def run(self, choose=min, rewards=lambda ticket: (0.0, 1.0), tokens=lambda ticket: 10, until=None):
        """Finish groups one after the other, with a trainer that takes no time."""
        while not self.scheduler.finished and self.scheduler.sealed_step != until:
            ticket = self.open[choose(self.open)]
            self.finish(ticket.group_id, rewards(ticket), tokens(ticket))
            self.send(VersionServed(self.scheduler.sealed_step))
        return self

    def restart(self, edit=lambda stored: None):
        entries = [each.entry for each in self.decisions[self._recorded :] if isinstance(each, Record)]
        edit(stored := merge([*self._stored, *entries]))
        self.scheduler = Scheduler(
            scheduling_policy(self.config), self.lanes, seed=self.seed, max_steps=self.max_steps, stored=stored
        )
        self.open, self._stored, self._recorded = {}, [self.scheduler.snapshot()], len(self.decisions)
        self.send(VersionServed(len(self.made(SealStep))))
        return self

    def made(self, kind):
        return [decision for decision in self.decisions if isinstance(decision, kind)]

    def examples(self):
        return [[(ticket.env, ticket.example) for ticket in tickets] for tickets in self.steps.values()]
