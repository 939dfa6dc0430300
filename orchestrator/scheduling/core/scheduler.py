"""The scheduler: a state machine with no I/O and no clock. Events go in, decisions come out.

The rules:

1. A step's quotas, whole groups for each lane, freeze when it enters the staleness window (`steps.py`, `mix.py`).
   Each unit of quota is a *place*, and an example is drawn for it (`lane.py`, `examples.py`).
2. A group opens only for a place, so there is room for it within the bound before any work is spent on it.
   It opens at the served version, or at a lagging server's if there is room for it even so.
3. A free slot goes to an evaluation, else to a rollout of an open group, else to the most urgent place (`slots.py`).
   A place that its lane can fill later without holding up a step is left for later (`pace.py`).
4. A step picks finished groups, oldest first, but only while every group left behind still fits by its last legal
   step. Otherwise it waits (`policies/reserve.py`).
5. The replacement of a failed or constant group inherits its place. Nothing is dropped for being slow, and the
   example of a failed group is drawn again (`examples.py`).

    unopened ──► open ──► whole ──► scored ──► picked ──► in a chunk
       ▲          │ ▲       │
       │          │ └───────┤ some rollouts failed
       └──────────┴─────────┘ discarded, or a restart

Rule 4 is the default policy's. Each file in `policies/` is another, and groups that one leaves too long are evicted.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from contracts.config.scheduling import LaneConfig
from inflight_common.errors import RunError
from orchestrator.scheduling.core.curriculum.history import outcome_of
from orchestrator.scheduling.core.events import (
    Decision,
    DiscardGroup,
    EvalRequested,
    Event,
    ExampleUnusable,
    GroupScored,
    LaneSetAside,
    OlderVersionSpare,
    Record,
    RolloutEnded,
    RolloutsFailed,
    ScoreGroup,
    Tick,
    Ticket,
    VersionPublished,
    VersionServed,
    WakeAt,
    Warn,
)
from orchestrator.scheduling.core.journal import FORMAT, Entry, Place
from orchestrator.scheduling.core.lane import Lane, LaneSpec, SchedulingPolicy
from orchestrator.scheduling.core.ledger import Ledger
from orchestrator.scheduling.core.pace import Pace
from orchestrator.scheduling.core.slots import Gate, OpenGroup, Slots
from orchestrator.scheduling.core.steps import Steps

# Rollouts started at once. The rest wait for a `Tick`, so that thousands of free slots don't stall the loop.
BURST = 256


class Scheduler:
    def __init__(
        self,
        policy: SchedulingPolicy,
        lanes: Sequence[LaneSpec],
        *,
        seed: int,
        max_steps: int | None,
        stored: Entry | None = None,
        standby: int = 0,
    ) -> None:
        """`stored` is a snapshot merged with the entries recorded since. Groups that were not scored open again.

        What is recorded from now on follows a new `snapshot`, which alone holds what `edits.py` has changed.
        `standby` more rollouts are started than there are slots, for a driver that holds them back itself.
        """
        self._config = config = policy.config
        self._decisions: list[Decision] = []
        self._ledger = Ledger(policy, lanes, seed, stored or Entry(FORMAT), self._decisions)
        self._lanes, self._counters = self._ledger.lanes, self._ledger.counters
        self._steps = Steps(config, self._ledger, max_steps, self._decisions)
        self._slots = Slots(config.slots + standby, {spec.name: Gate(spec.config) for spec in lanes})
        self._pace = Pace(list(self._lanes), config.max_staleness, self._slots)
        self._open: dict[int, OpenGroup] = {}
        self._due: list[Lane] | None = None  # caches `_due_lanes`
        self._serving = False
        self._spare_version: int | None = None
        self._published = 0
        self._eval_id = 0
        self._wake_s: float | None = None
        self._between_bursts = False
        self._constant_kept = Counter[str]()

    def snapshot(self) -> bytes:
        return self._ledger.snapshot()

    def handle(self, event: Event, now_s: float) -> list[Decision]:
        match event:
            case RolloutEnded():
                self._rollout_ended(event, now_s)
            case GroupScored():
                self._group_scored(event, now_s)
            case RolloutsFailed():
                self._rollouts_failed(event, now_s)
            case ExampleUnusable():
                self._example_unusable(event, now_s)
            case VersionServed():
                self._version_served(event.version, now_s)
            case OlderVersionSpare():
                self._spare_version = event.version
                return []
            case VersionPublished():
                self._published = max(self._published, event.version)
                self._pace.published(event.version, now_s)
                self._build_steps([], now_s)
            case EvalRequested():
                self._open_evaluation(event)
            case LaneSetAside():
                self._set_aside(self._lanes[event.env], now_s)
            case Tick():
                self._wake_s = None  # a timer may fire a little early, and then has to be set again
                self._between_bursts = False
        if not self._between_bursts:
            self._fill_slots(now_s)
        entry = self._ledger.journal.flush()
        decisions = self._decisions.copy() if entry is None else [Record(entry), *self._decisions]
        self._decisions.clear()
        return decisions

    # What the driver may ask

    @property
    def finished(self) -> bool:
        """The last step is sealed. Evaluations still run."""
        return self._steps.finished

    @property
    def sealed_step(self) -> int:
        return self._counters.sealed

    @property
    def served_version(self) -> int:
        """The newest that groups have opened at, in any start of the run."""
        return self._counters.served

    @property
    def inflight(self) -> int:
        return min(self._slots.inflight, self._config.slots)

    @property
    def has_spare_slots(self) -> bool:
        """Some are free, and nothing waits for one."""
        slots = self._slots
        return slots.inflight < self._config.slots and not (slots.waiting_envs() or self._due_lanes())

    @property
    def idle_reason(self) -> str | None:
        """Why the free slots stay free: "env_limit", "just_in_time", "staleness" or "end". None if none do."""
        if self._slots.inflight >= self._config.slots or self._between_bursts:
            return None
        if self._slots.waiting_envs() or self._due_lanes():
            return "env_limit"
        if self._serving and any(self._place_by(lane, math.inf) for lane in self._lanes.values()):
            return "just_in_time"
        return "end" if self._steps.all_frozen else "staleness"

    def held_groups(self) -> set[int]:
        """The scored groups that are not yet in a chunk."""
        return {place.group_id for place in self._ledger.places() if place.tokens is not None}

    def gauges(self) -> dict[str, dict[str, int]]:
        """The state of each lane's training groups. Epochs count from 0."""
        return self._ledger.gauges(self._open)

    def course_figures(self) -> dict[str, dict[str, float]]:
        """What the curriculum knows of each lane. Empty without one."""
        return self._ledger.course_figures() if self._config.curriculum else {}

    # Events

    def _rollout_ended(self, event: RolloutEnded, now_s: float) -> None:
        group = self._open.get(event.group_id)
        if group and event.index in group.running:
            self._slots.release(group, event.index, now_s)
            if group.whole:
                self._decisions.append(ScoreGroup(group.ticket))

    def _rollouts_failed(self, event: RolloutsFailed, now_s: float) -> None:
        if not (group := self._open.get(event.group_id)):
            return
        failed = sorted(set(event.indices).difference(group.queued), reverse=True)
        if event.charged or event.final:
            group.failures = Counter(failed) + (group.failures or Counter())
            if event.final or max(group.failures.values(), default=0) > self._config.max_retries:
                self._give_up(group, now_s)
                return
        for index in group.running.intersection(failed):
            self._slots.release(group, index, now_s)
        group.queued += failed
        if group.queued:
            self._slots.enqueue(group)
        elif group.whole:
            self._decisions.append(ScoreGroup(group.ticket))

    def _example_unusable(self, event: ExampleUnusable, now_s: float) -> None:
        if not (group := self._open.get(event.group_id)):
            return
        self._discard(group, "unusable", now_s)
        if place := group.place:
            lane = self._lanes[place.env]
            if not event.lasting:
                lane.state.conditions = "unknown"
                lane.touch()
            lane.examples.move(place.example, "unusable")
            self._hand_on([place, *self._drawn_again(place)], now_s)

    def _group_scored(self, event: GroupScored, now_s: float) -> None:
        group = self._open.get(event.group_id)
        if not group or not group.whole:
            return
        if not (place := group.place):
            del self._open[event.group_id]
            return
        lane = self._lanes[place.env]
        lane.examples.rate(place.example, math.fsum(event.rewards) / len(event.rewards))
        place.outcome = outcome_of(event.rewards, event.teaches) if self._config.curriculum else None
        if lane.filters and min(event.rewards) == max(event.rewards) and not event.teaches:
            if place.replacements < self._config.max_replacements:
                place.replacements += 1
                lane.count(place)
                self._discard(group, "constant", now_s)
                self._hand_on([place], now_s)
                return
            self._warn_of_constant_group(lane)
        del self._open[event.group_id]
        lane.accept(place, event.tokens)
        self._pace.closed(place, now_s)
        self._build_steps([lane], now_s)

    def _version_served(self, version: int, now_s: float) -> None:
        if self._serving and version <= self._counters.served:
            return
        self._serving = True
        self._counters.served = max(self._counters.served, version)
        self._published = max(self._published, version)
        self._pace.served(version, now_s)
        self._steps.replan()
        self._build_steps(self._lanes.values(), now_s)

    def _open_evaluation(self, request: EvalRequested) -> None:
        self._slots.gates.setdefault(request.env, Gate(request.limits or LaneConfig()))
        for example in range(request.examples):
            self._eval_id -= 1
            version = request.version
            ticket = Ticket(self._eval_id, request.env, example, request.size, version, version, step=version)
            self._open_group(ticket, None)

    # Groups that leave without being trained

    def _give_up(self, group: OpenGroup, now_s: float) -> None:
        self._discard(group, "failed", now_s)
        if not (place := group.place):
            return
        examples = self._lanes[place.env].examples
        examples.fail(place.example)
        spared = self._drawn_again(place) if examples.excluded.get(place.example) == "failing" else []
        for each in spared:
            examples.owe(each.example)
        self._hand_on([place, *spared], now_s)

    def _drawn_again(self, place: Place) -> list[Place]:
        """The unopened places of its example. A short list is drawn more than once within the window."""
        others = self._lanes[place.env].places.values()
        return [other for other in others if other.example == place.example and other.version is None]

    def _discard(self, group: OpenGroup, reason: str, now_s: float) -> None:
        del self._open[group.ticket.group_id]
        self._slots.cancel(group, now_s)
        self._decisions.append(DiscardGroup(group.ticket, reason))

    def _hand_on(self, places: list[Place], now_s: float) -> None:
        self._due = None
        if lost := [place for place in places if not self._lanes[place.env].replace(place)]:
            for place in lost:
                self._pace.closed(place, now_s)
            self._steps.replan()
            self._build_steps(self._lanes.values(), now_s)

    def _set_aside(self, lane: Lane, now_s: float) -> None:
        lane.examples.suspended = True
        left = [each for each in self._lanes.values() if not each.examples.suspended]
        if not any(each.schedule.ends_at == math.inf or each.schedule.ends_at > self._steps.last_step for each in left):
            which = "that has a weight to the end of the run " * bool(left)
            raise RunError(f"every environment {which}has been set aside. The warnings above give the reason for each.")
        unscored = [place for place in lane.places.values() if place.tokens is None]
        for place in unscored:
            if group := self._open.get(place.group_id):
                self._discard(group, "failed", now_s)
            lane.examples.put_back(place.example)
        self._hand_on(unscored, now_s)

    def _evict(self, now_s: float) -> None:
        """Drop the groups that no step can take. Only a surplus leaves any, or a config changed on resume."""
        for lane in self._lanes.values():
            for place in list(lane.places.values()):
                if place.version is None:
                    continue
                if lane.last_legal_step(place.version) > self._counters.sealed and not self.finished:
                    continue
                if group := self._open.get(place.group_id):
                    self._discard(group, "evicted", now_s)
                else:
                    self._decisions.append(DiscardGroup(self._ticket(place), "evicted"))
                self._pace.closed(place, now_s)
                lane.count(place)
                lane.remove(place)

    def _warn_of_constant_group(self, lane: Lane) -> None:
        self._constant_kept[lane.name] += 1
        if (count := self._constant_kept[lane.name]).bit_count() == 1:
            self._decisions.append(
                Warn(
                    f'"{lane.name}" gave {self._config.max_replacements + 1} constant groups in a row, so the last '
                    f"takes the place ({count} so far). Its examples may be too easy or too hard for the model."
                )
            )

    # Steps and slots

    def _build_steps(self, changed: Iterable[Lane], now_s: float) -> None:
        if not self._serving:
            return
        self._due = None
        while True:
            for lane in changed:
                self._steps.pick_from(lane)
            if not self._steps.seal():
                break
            self._pace.sealed(self._counters.sealed, now_s)
            self._evict(now_s)
            self._steps.replan()
            changed = self._lanes.values()
        if self._published >= self._counters.sealed:  # a busy trainer would gain nothing from small chunks
            self._steps.stream()

    def _fill_slots(self, now_s: float) -> None:
        slots = self._slots
        burst_ends = slots.inflight + BURST
        while slots.inflight < slots.count:
            if slots.inflight == burst_ends:
                self._between_bursts = True
                self._decisions.append(WakeAt(now_s))
                return
            if start := slots.start_queued(now_s):
                self._decisions.append(start)
            elif lane := next((lane for lane in self._due_lanes() if slots.gates[lane.name].admits(now_s)), None):
                place = lane.open(self._opening_version(lane))
                self._pace.opened(place, now_s)
                self._open_group(self._ticket(place), place)
                self._due = None
            else:
                self._wake_for_rates(now_s)
                return

    def _opening_version(self, lane: Lane) -> int:
        served, spare = self._counters.served, self._spare_version
        return spare if spare is not None and spare < served and lane.has_room_at(spare) else served

    def _due_lanes(self) -> list[Lane]:
        """The lanes that should open a group now, the most urgent first. Only evaluations run before any serving."""
        if not self._serving:
            return []
        if self._due is None:
            served, ahead = self._counters.served, self._pace.steps_ahead
            due = [place for name, lane in self._lanes.items() if (place := self._place_by(lane, served + ahead[name]))]
            self._due = [self._lanes[place.env] for place in sorted(due, key=self._pace.urgency)]
        return self._due

    def _place_by(self, lane: Lane, by_step: float) -> Place | None:
        place = lane.next_place
        return place if place and 0 < place.step <= min(by_step, self._steps.last_step) else None

    def _wake_for_rates(self, now_s: float) -> None:
        waiting = self._slots.waiting_envs() + [lane.name for lane in self._due_lanes()]
        times_s = [time_s for env in waiting if (time_s := self._slots.gates[env].opens_at_s) > now_s]
        if times_s and (wake_s := min(times_s)) != self._wake_s:
            self._wake_s = wake_s
            self._decisions.append(WakeAt(wake_s))

    def _open_group(self, ticket: Ticket, place: Place | None) -> None:
        group = self._open[ticket.group_id] = OpenGroup(ticket, place, list(reversed(range(ticket.size))))
        self._slots.enqueue(group)

    def _ticket(self, place: Place) -> Ticket:
        assert place.version is not None, "only a group that has opened has a ticket"
        lane = self._lanes[place.env]
        retried = lane.examples.failed_alone(place.example)
        level = lane.levels[place.example] if lane.levels else None
        return Ticket(
            place.group_id, place.env, place.example, lane.size, place.version, None, retried, place.step, level
        )
