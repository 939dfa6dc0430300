"""Reserving against its two peers, on virtual time: synchronous training, and dropping what goes stale."""

import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import product

from inflight_rl.plan.advice import Adviser
from inflight_rl.plan.scenario import Scenario
from inflight_rl.plan.simulation import Simulation
from inflight_rl.plan.trace import Prediction, summarize
from inflight_rl.plan.workloads import read_workloads
from orchestrator.scheduling.core import events
from scripts.benchmarks.orchestration.rig import REPEATS
from testkit import ROOT
from testkit.figure import Figure

_WORKLOADS = ROOT / "configs" / "workloads.toml"


class DropStale:
    """The usual design: keep every slot full, batch groups as they finish, and drop those that outlive the bound."""

    def __init__(self, scenario: Scenario) -> None:
        self._config, self._envs = scenario.config, scenario.envs
        self._random = random.Random(scenario.seed)
        self._open: dict[int, events.Ticket] = {}
        self._running = Counter[int]()
        self._queued: list[events.StartRollout] = []
        self._batch: list[int] = []
        self._opened = self._served = self._sealed = 0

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
                self._batch.append(group_id)
                if len(self._batch) * self._config.rollouts_per_example == self._config.batch_size:
                    decisions += self._seal()
        while self._running.total() < self._config.slots and (self._queued or self._open_group()):
            decisions.append(start := self._queued.pop(0))
            self._running[start.ticket.group_id] += 1
        return decisions

    def _seal(self) -> list[events.Decision]:
        self._sealed += 1
        chunk, self._batch = events.WriteChunk(self._sealed, 0, tuple(self._batch)), []
        stale = [ticket for ticket in self._open.values() if self._is_stale(ticket.version)]
        for ticket in stale:
            del self._open[ticket.group_id], self._running[ticket.group_id]
        self._queued = [start for start in self._queued if start.ticket.group_id in self._open]
        return [chunk, events.SealStep(self._sealed, 1), *(events.DiscardGroup(each, "evicted") for each in stale)]

    def _open_group(self) -> bool:
        if self._is_stale(self._served):
            return False
        [env] = self._random.choices(self._envs, [env.config.weight for env in self._envs])
        example, size = self._random.randrange(len(env.costs)), self._config.rollouts_per_example
        self._opened += 1
        ticket = self._open[self._opened] = events.Ticket(self._opened, env.name, example, size, self._served)
        self._queued = [events.StartRollout(ticket, index) for index in range(size)]
        return True

    def _is_stale(self, version: int) -> bool:
        return self._sealed - version > self._config.max_staleness


def _dropping(scenario: Scenario) -> Prediction:
    trace = Simulation(scenario, DropStale(scenario).handle).run()
    for group in trace.groups.values():  # it works on past the last step
        if (group.step or 0) > scenario.steps:
            group.step = None
    return summarize(scenario, trace)


def _figures(outcome: Prediction) -> dict[str, float]:
    names = ("seconds_per_step", "mean_staleness", "wasted", "mix_error", "length_bias")
    return {name: round(getattr(outcome, name), 3) for name in names}


def _simulate(name: str, design: str, seed: int) -> Prediction:
    scenario = read_workloads(_WORKLOADS)[name].scenario(name, seed)
    if design == "drop_stale":
        return _dropping(scenario)
    return Adviser(scenario).predict(**({"max_staleness": 0} if design == "synchronous" else {}))


def run() -> list[Figure]:
    """The spread is over seeds. The details are those of the first."""
    names, seeds = list(read_workloads(_WORKLOADS)), range(REPEATS)
    cases = [*product(names, ["drop_stale"], [0]), *product(names, ["reserve", "synchronous"], seeds)]
    with ProcessPoolExecutor() as processes:
        outcomes = dict(zip(cases, processes.map(_simulate, *zip(*cases, strict=True)), strict=True))
    step_s = {case: outcome.seconds_per_step for case, outcome in outcomes.items()}
    return [
        Figure(
            f"scheduling/{name}: simulated steps an hour, over synchronous training",
            [step_s[name, "synchronous", seed] / step_s[name, "reserve", seed] for seed in seeds],
            target=4.8,
            details={each: _figures(outcomes[name, each, 0]) for each in ("reserve", "synchronous", "drop_stale")},
        )
        for name in names
    ]
