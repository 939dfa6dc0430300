"""Runs the scheduler against a model of the servers and the trainer, on virtual time."""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from inflight_rl.plan.scenario import GroupCost, Scenario, rollout_speed
from inflight_rl.plan.trace import GroupTrace, Trace
from orchestrator.scheduling.core.events import (
    Decision,
    DiscardGroup,
    EvalRequested,
    Event,
    GroupScored,
    RolloutEnded,
    ScoreGroup,
    SealStep,
    StartRollout,
    Tick,
    Ticket,
    VersionPublished,
    VersionServed,
    WakeAt,
    WriteChunk,
)
from orchestrator.scheduling.core.lane import LaneSpec
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.policies import scheduling_policy

_REWARDS = (0.0, 1.0)


class _Clock:
    """Jobs that all advance at one speed, which may change at any event."""

    def __init__(self) -> None:
        self.reading_s = 0.0
        self.jobs: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def after(self, work_s: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self.jobs, (self.reading_s + work_s, next(self._order), action, arguments))

    def next_in_s(self, speed: float) -> float:
        return (self.jobs[0][0] - self.reading_s) / speed if self.jobs and speed else math.inf

    def finish_next(self) -> None:
        self.reading_s, _, action, arguments = heapq.heappop(self.jobs)
        action(*arguments)


def simulate(scenario: Scenario) -> Trace:
    lanes = [LaneSpec(env.name, len(env.costs), env.config) for env in scenario.envs]
    scheduler = Scheduler(scheduling_policy(scenario.config), lanes, seed=scenario.seed, max_steps=scenario.steps)
    return Simulation(scenario, scheduler.handle).run()


class Simulation:
    def __init__(self, scenario: Scenario, handle: Callable[[Event, float], list[Decision]]) -> None:
        self._scenario = scenario
        self._handle = handle
        self._costs = {env.name: env.costs for env in scenario.envs}
        self._wall, self._servers, self._trainer, self._weights = _Clock(), _Clock(), _Clock(), _Clock()
        self._trace = Trace()
        self._generating: set[tuple[int, int]] = set()
        self._trainer_queue = deque[tuple[float, int | None]]()  # work, and the step that it ends
        self._published = self._served = 0
        self._loading = False
        self._evaluating = Counter[int]()  # unscored groups by version

    def run(self) -> Trace:
        scenario, cores = self._scenario, self._scenario.cores
        clocks = servers, wall, trainer, weights = self._servers, self._wall, self._trainer, self._weights
        self._serve(0)
        while self._published < scenario.steps:
            generating = 0 if self._loading else len(self._generating)
            speed = cores.speed(bool(trainer.jobs), bool(generating), len(weights.jobs)) if cores else 1
            server_speed = speed * rollout_speed(generating, scenario.saturates_at) if generating else 0
            waits_s = (
                servers.next_in_s(server_speed),
                wall.next_in_s(1),
                trainer.next_in_s(speed),
                weights.next_in_s(speed),
            )
            wait_s = min(waits_s)
            assert wait_s < math.inf, "the scheduler has stalled"
            servers.reading_s += wait_s * server_speed
            wall.reading_s += wait_s
            trainer.reading_s += wait_s * speed
            weights.reading_s += wait_s * speed
            self._trace.generation_s += wait_s * server_speed * generating
            clocks[waits_s.index(wait_s)].finish_next()
        return self._trace

    def _send(self, event: Event) -> None:
        now_s = self._wall.reading_s
        for decision in self._handle(event, now_s):
            match decision:
                case StartRollout():
                    self._start(decision.ticket, decision.index)
                case ScoreGroup(ticket):
                    self._wall.after(self._cost(ticket).score_s, self._scored, ticket)
                case DiscardGroup(ticket):
                    self._trace.groups[ticket.group_id].discard(now_s)
                    self._generating -= {(ticket.group_id, index) for index in range(ticket.size)}
                case WriteChunk(step, _, group_ids):
                    groups = [self._trace.groups[group_id] for group_id in group_ids]
                    for group in groups:
                        group.step = step
                    self._train(sum(group.cost.train_s for group in groups), None)
                case SealStep(step):
                    self._train(self._scenario.export_s, step)
                case WakeAt(time_s):  # a hair late, since the sum may round to just before it
                    self._wall.after(time_s - now_s + math.ulp(time_s), self._send, Tick())

    # Rollouts

    def _cost(self, ticket: Ticket) -> GroupCost:
        costs, evaluations = self._costs[ticket.env], self._scenario.evaluations
        if ticket.evaluation is not None and evaluations and evaluations.rollout_s:
            return GroupCost([evaluations.rollout_s], [0], score_s=0, train_s=0)
        return costs[ticket.example % len(costs)]

    def _start(self, ticket: Ticket, index: int) -> None:
        if not (group := self._trace.groups.get(ticket.group_id)):
            group = self._trace.groups[ticket.group_id] = GroupTrace(ticket, self._cost(ticket))
        group.started_s.append(self._wall.reading_s)
        group.versions.append(self._served)
        self._generating.add((ticket.group_id, index))
        self._servers.after(group.cost.generation_s[index % len(group.cost.other_s)], self._generated, group, index)

    def _generated(self, group: GroupTrace, index: int) -> None:
        self._generating.discard((group.ticket.group_id, index))
        if other_s := group.cost.other_s[index % len(group.cost.other_s)]:
            self._wall.after(other_s, self._ended, group, index)
        else:
            self._ended(group, index)

    def _ended(self, group: GroupTrace, index: int) -> None:
        if not group.discarded:
            group.ended_s[index] = self._wall.reading_s
            self._send(RolloutEnded(group.ticket.group_id, index))

    def _scored(self, ticket: Ticket) -> None:
        self._send(GroupScored(ticket.group_id, _REWARDS, self._cost(ticket).tokens))
        if ticket.evaluation is not None:
            self._evaluating -= Counter([ticket.evaluation])
            self._reload()

    # The trainer and the weights

    def _train(self, work_s: float, ends_step: int | None) -> None:
        self._trainer_queue.append((work_s, ends_step))
        if not self._trainer.jobs:
            self._trainer.after(work_s, self._trained, self._wall.reading_s)

    def _trained(self, since_s: float) -> None:
        now_s = self._wall.reading_s
        _, ends_step = self._trainer_queue.popleft()
        self._trace.training_s += now_s - since_s
        if self._trainer_queue:
            self._trainer.after(self._trainer_queue[0][0], self._trained, now_s)
        if ends_step is not None:
            self._weights.after(self._scenario.write_s, self._publish, ends_step)

    def _publish(self, version: int) -> None:
        self._published = version
        self._trace.published_s.append(self._wall.reading_s)
        self._send(VersionPublished(version))
        self._reload()

    def _reload(self) -> None:
        version, evaluations = self._published, self._scenario.evaluations
        if evaluations and evaluations.hold_version:
            next_due = (self._served // evaluations.interval + 1) * evaluations.interval
            version = self._served if self._evaluating else min(version, next_due)
        if version > self._served and not self._loading:
            self._loading = True
            self._weights.after(self._scenario.reload_s, self._serve, version)

    def _serve(self, version: int) -> None:
        evaluations, before = self._scenario.evaluations, self._served if version else -1
        self._loading, self._served = False, version
        if evaluations and version // evaluations.interval > before // evaluations.interval:
            for env in self._costs:
                self._evaluating[version] += evaluations.num_examples
                self._send(EvalRequested(version, env, evaluations.num_examples, evaluations.rollouts_per_example))
        self._send(VersionServed(version))
        self._reload()
