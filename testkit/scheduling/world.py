"""A hostile driver. One seed gives a config, an order of events, failures, cancellations and crashes."""

import random
from collections import Counter
from dataclasses import dataclass, replace

from contracts.config.curriculum import CurriculumConfig
from contracts.config.scheduling import LaneConfig, PoolsConfig, SchedulingConfig
from contracts.config.weight import first_empty_step
from inflight_common.errors import RunError
from orchestrator.protocol.levels import Levels
from orchestrator.scheduling.core.edits import REMOVED, move_examples
from orchestrator.scheduling.core.events import (
    DiscardGroup,
    EvalRequested,
    ExampleUnusable,
    GroupScored,
    LaneSetAside,
    OlderVersionSpare,
    Record,
    RolloutEnded,
    RolloutsFailed,
    ScoreGroup,
    SealStep,
    StartRollout,
    Tick,
    VersionPublished,
    VersionServed,
    WakeAt,
    WriteChunk,
)
from orchestrator.scheduling.core.journal import merge
from orchestrator.scheduling.core.lane import LaneSpec
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.policies import scheduling_policy
from testkit.scheduling.audit import Audit, require, weight_at

POLICIES = ("reserve", "in_order", "oversample")
_MOST_EVENTS = 20_000


@dataclass(frozen=True)
class Setup:
    config: SchedulingConfig
    lanes: list
    max_steps: int | None


def random_weight(rng, scheduled):
    if scheduled and rng.random() < 0.8:
        steps = sorted(rng.sample(range(8), rng.randint(1, 3)))
        return [[step, rng.choice([0, 0, 0.25, 1, 7])] for step in steps]
    return rng.choice([1, 1, 2, 3, 0.25, 7])


def erratic(histories, step):
    """A user's rule that swings between extremes."""
    return {key: random.Random(repr((key, each, step))).choice([0, 1, 1e6]) for key, each in histories.items()}


def random_curriculum(rng):
    own = f"{__name__}:erratic"
    mix, difficulty = rng.choice([(own, "fixed"), (own, own), ("fixed", "frontier"), ("progress", "frontier")])
    return CurriculumConfig(mix=mix, difficulty=difficulty)


def with_examples(rng, lane, **changes):
    count = rng.choice([1, 2, 3, 5, 8])
    levels = Levels((1, 2, 5), bytes(rng.choices(range(3), k=count))) if rng.random() < 0.5 else None
    return replace(lane, examples=count, levels=levels, **changes)


def with_keys(lanes, **keys):
    """Of the first lane."""
    return [replace(lanes[0], config=lanes[0].config.model_copy(update=keys)), *lanes[1:]]


def never_empty(lanes):
    return with_keys(lanes, weight=1) if first_empty_step([lane.config.schedule for lane in lanes]) else lanes


def random_lane(rng, name, config, unequal, scheduled=False):
    def sometimes(value):
        return value if rng.random() < 0.15 else None

    lane = LaneConfig(
        weight=random_weight(rng, scheduled),
        rollouts_per_example=rng.randint(min(2, config.batch_size), min(4, config.batch_size)) if unequal else None,
        max_inflight_rollouts=sometimes(rng.randint(1, config.slots)),
        max_rollouts_per_s=sometimes(rng.choice([0.2, 2, 50])),
        pools=sometimes(PoolsConfig(easy_reward=1, hard_reward=0, easy_share=rng.choice([0, 0.5]))),
    )
    return with_examples(rng, LaneSpec(name, 1, lane, code="0"))


def random_setup(rng):
    size, groups, policy = rng.choice([1, 1, 2, 2, 3]), rng.randint(1, 4), rng.choice(POLICIES)
    keys = {"surplus_ratio": rng.choice([0.1, 0.5, 1.5])} if policy == "oversample" else {}
    if size > 1 and rng.random() < 0.3:
        keys |= {"dynamic_sampling": True, "max_replacements": rng.randint(1, 2)}
    config = SchedulingConfig(
        batch_size=size * groups,
        batch_tokens=rng.randint(5, 80) if rng.random() < 0.15 else None,
        rollouts_per_example=size,
        max_inflight_rollouts=rng.choice([1, 2, 3, 5, 8, 13, 30]),
        max_staleness=rng.choice([0, 1, 1, 2, 2, 3, 5]),
        policy=policy,
        min_chunk_groups=1 if rng.random() < 0.3 else None,
        max_epochs=rng.randint(1, 2) if rng.random() < 0.3 else None,
        max_retries=rng.randint(0, 1),
        curriculum=random_curriculum(rng) if rng.random() < 0.25 else None,
        **keys,
    )
    unequal, scheduled, count = rng.random() < 0.2, rng.random() < 0.3, rng.choice([1, 1, 2, 2, 3, 6])
    lanes = never_empty([random_lane(rng, f"env{number}", config, unequal, scheduled) for number in range(count)])
    return Setup(config, lanes, None if config.max_epochs and rng.random() < 0.7 else rng.randint(1, 9))


def reconfigured(rng, setup):
    """A change that a user may make before resuming."""
    config, lanes = setup.config, setup.lanes
    match rng.randrange(9):
        case 0 if config.max_epochs:
            return replace(setup, config=config.model_copy(update={"max_epochs": rng.randint(1, 3)}))
        case 4:
            return replace(setup, lanes=[replace(lanes[0], code=str(rng.random())), *lanes[1:]])
        case 5:
            return replace(setup, lanes=[replace(lane, conditions=str(rng.random())) for lane in lanes])
        case 6 | 7:
            edited = with_examples(rng, lanes[0], rows=lanes[0].rows + 1)
            return replace(setup, lanes=[edited, *lanes[1:]])
        case 8 if len(lanes) > 1:
            return replace(setup, lanes=never_empty(lanes[:-1]))
        case 1:
            return replace(setup, lanes=[*lanes, random_lane(rng, f"added{rng.random()}", config, False)])
        case 2:
            edited = with_keys(lanes, weight=rng.choice([0, 0.5, 4]), max_inflight_rollouts=1)
            return replace(setup, lanes=never_empty(edited))
        case 3:
            return replace(setup, config=config.model_copy(update={"policy": rng.choice(POLICIES)}))
    return replace(setup, max_steps=setup.max_steps and setup.max_steps + 2)


class World:
    def __init__(self, seed):
        self.seed = seed
        self.rng = rng = random.Random(seed)
        self.setup = random_setup(rng)
        self.fault_rate, self.crash_rate = rng.choice([0, 0.05, 0.2]), rng.choice([0, 0.01, 0.05])
        self.delay_s = {name: rng.choice([0.1, 1, 10]) for name in ("trainer", "servers", "env0", "env1", "env2")}
        self.audit = Audit()
        self.seen = Counter()  # what this run has exercised
        self.now_s, self.published = 0.0, 0
        self.snapshot, self.journal, self.synced = None, [], 0  # the journal holds (entry, facts up to it)
        self.snapshot_facts = 0
        self.moved = None  # where an edit has put each row of the first lane

    def run(self):
        self._start()
        try:
            for _ in range(_MOST_EVENTS):
                if not self.agenda:
                    require(self.scheduler.finished, "progress", "nothing runs, and the run is not finished")
                    self.audit.finish(self.scheduler)
                    if self.rng.random() < 0.8:
                        return self.seen
                    self.synced = len(self.journal)
                    self._crash()
                elif self.rng.random() < self.crash_rate and self.seen["crash"] < 5:
                    self._crash()
                else:
                    key = min(self.agenda, key=self.agenda.get)
                    self.now_s = max(self.now_s, self.agenda.pop(key))
                    self._happen(*key)
        except RunError:
            event = self.last_event
            lane = self.audit.lanes[self.audit.open[event.group_id].env] if event else self.setup.lanes[0]
            unusable = sum(env == lane.name and example >= 0 for env, example in self.audit.unusable)
            require(unusable == lane.examples - bool(event), "progress", "the run stopped with usable examples left")
            return self.seen + Counter(["no usable example"])
        return require(False, "progress", "the run never ends")

    def _start(self):
        setup, entries = self.setup, [entry for entry, _ in self.journal]
        stored = merge(filter(None, [self.snapshot, *entries]))
        self.last_event = None
        self.audit.start(setup, self.journal[-1][1] if self.journal else self.snapshot_facts, self.moved)
        if self.moved and setup.lanes[0].name in stored.lanes:
            moved = dict(enumerate(self.moved))
            move_examples(stored, setup.config, setup.lanes[0], self.seed, lambda at: moved.get(at, REMOVED))
        self.scheduler = Scheduler(
            scheduling_policy(setup.config), setup.lanes, seed=self.seed, max_steps=setup.max_steps, stored=stored
        )
        self.moved = None
        self._take_snapshot()
        require(self.scheduler.sealed_step == self.audit.sealed, "accounting", "a seal was lost")
        self.agenda = {}  # when each thing will happen
        self._maybe_evaluate()
        self._send(VersionPublished(self.published))
        self._send(VersionServed(self.published))
        self._wake_trainer()

    def _crash(self):
        self.seen["crash"] += 1
        del self.journal[self.rng.randint(self.synced, len(self.journal)) :]
        if self.rng.random() < 0.5:
            before, self.setup = self.setup, reconfigured(self.rng, self.setup)
            old, new = before.lanes[0], self.setup.lanes[0]
            if old.rows != new.rows:
                self.moved = self.rng.sample([*range(new.examples), *[REMOVED] * old.examples], old.examples)
            self.seen.update({"rows edited": old.rows != new.rows, "code edited": old.code != new.code})
            self.audit.reconfigured |= before.lanes != self.setup.lanes
            self.audit.may_evict |= before.config.policy != self.setup.config.policy
            self.seen["reconfigured"] += 1
        self._start()

    def _happen(self, what, group=None, index=None):
        rng = self.rng
        if what == "tick":
            self._send(Tick())
        elif what == "trainer":
            self.published += 1
            self._send(VersionPublished(self.published))
            self.agenda.setdefault(("servers",), self._later("servers"))
            self._wake_trainer()
        elif what == "servers":
            self._maybe_evaluate()
            if self.seed % 3 == 0:  # a server lags
                self._send(OlderVersionSpare(self.rng.choice([None, max(0, self.published - self.rng.randint(1, 3))])))
            self._send(VersionServed(self.published))
        elif what == "late":
            self._send(rng.choice([RolloutEnded(group, 0), RolloutsFailed(group, (0,)), GroupScored(group, (1,), 1)]))
        elif rng.random() < self.fault_rate:
            self._fail(group, index)
        elif what == "rollout":
            self._send(RolloutEnded(group, index))
        else:
            rewards = tuple(float(rng.random() < 0.5) for _ in range(self.audit.open[group].size))
            self._send(GroupScored(group, rewards, rng.randint(5, 40), teaches=rng.random() < 0.2))

    def _fail(self, group, index):
        lasting = {lane.name for lane in self.setup.lanes if weight_at(lane, 99)} - self.audit.set_aside
        if group >= 0 and lasting - {self.audit.open[group].env} and self.rng.random() < 0.03:
            self.seen["set aside"] += 1
            self._send(LaneSetAside(self.audit.open[group].env))
            return
        if index is not None and self.rng.random() < 0.1:
            self._send(ExampleUnusable(group))
            return
        started = set(range(self.audit.open[group].size)) - self.audit.unstarted[group]
        indices = tuple(started) if index is None or self.rng.random() < 0.3 else (index,)
        for each in indices:
            self.agenda.pop(("rollout", group, each), None)
        self._send(RolloutsFailed(group, indices, charged=self.rng.random() < 0.7, final=self.rng.random() < 0.05))

    def _maybe_evaluate(self):
        if self.rng.random() < 0.1:
            env = self.rng.choice(["env0", "held-out"])
            self._send(EvalRequested(self.published, env, self.rng.randint(1, 2), self.rng.randint(1, 2)))

    def _wake_trainer(self):
        if self.published < self.audit.sealed:
            self.agenda.setdefault(("trainer",), self._later("trainer"))

    def _later(self, who):
        return self.now_s + self.delay_s.get(who, 1) * self.rng.paretovariate(1.2)

    def _send(self, event):
        self.last_event = event
        decisions = self.scheduler.handle(event, self.now_s)
        self.audit.observe(event, decisions, self.scheduler, self.now_s)
        if self.rng.random() < 0.05:
            self.audit.check_gauges(self.scheduler)
        for decision in decisions:
            kind = type(decision)
            if kind is StartRollout:
                is_older = decision.ticket.evaluation is None and decision.ticket.version < self.audit.served
                self.seen["opened on a lagging server"] += is_older and decision.ticket.version == self.audit.spare
                self.agenda["rollout", decision.ticket.group_id, decision.index] = self._later(decision.ticket.env)
            elif kind is ScoreGroup:
                self.agenda["scoring", decision.ticket.group_id] = self._later("scoring")
            elif kind is Record:
                self.journal.append((decision.entry, len(self.audit.facts)))
            elif kind is DiscardGroup:
                self._cancel(decision)
            elif kind is WakeAt:
                self.agenda["tick",] = decision.time_s - (0.001 if self.rng.random() < 0.1 else 0)
            elif kind in (WriteChunk, SealStep):
                self._write(decision)

    def _cancel(self, discard):
        group = discard.ticket.group_id
        self.seen[discard.reason] += 1
        self.agenda = {key: time_s for key, time_s in self.agenda.items() if key[1:2] != (group,)}
        if self.rng.random() < 0.3:  # a message that crossed the cancellation
            self.agenda["late", group] = self._later("late")

    def _write(self, decision):
        self.synced = len(self.journal)
        if type(decision) is WriteChunk:
            self.seen["streamed"] += decision.index > 0
            return
        self.seen[self.setup.config.policy] += 1
        self.seen["weight 0"] += not all(weight_at(lane, decision.step) for lane in self.setup.lanes)
        self.seen["curriculum"] += bool(self.setup.config.curriculum)
        self.seen["data ended"] += decision.ends_data
        self._wake_trainer()
        if self.rng.random() < 0.3:
            self._take_snapshot()

    def _take_snapshot(self):
        self.snapshot, self.snapshot_facts = self.scheduler.snapshot(), len(self.audit.facts)
        self.journal, self.synced = [], 0


def check_seeds(seeds):
    """Run each seed's world, and count what they exercised."""
    seen = Counter()
    for seed in seeds:
        try:
            seen += World(seed).run()
        except Exception as error:
            error.add_note(f"Run it again with: uv run scripts/check_scheduler.py --first {seed} --seeds 1")
            raise
    return seen
