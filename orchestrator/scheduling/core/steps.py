"""A step's life: its quotas freeze when it enters the staleness window, it picks groups, and it is sealed."""

import math
from collections.abc import Iterator

from contracts.config.scheduling import SchedulingConfig
from orchestrator.scheduling.core import mix
from orchestrator.scheduling.core.curriculum.rules import rule_for
from orchestrator.scheduling.core.events import Decision, SealStep, Warn, WriteChunk
from orchestrator.scheduling.core.lane import Lane
from orchestrator.scheduling.core.ledger import Ledger

_MOST_CORRECTION = 0.5  # how far one step's size may differ from the target, to make up for earlier steps


class Steps:
    def __init__(
        self, config: SchedulingConfig, ledger: Ledger, max_steps: int | None, decisions: list[Decision]
    ) -> None:
        self.last_step = (math.inf if max_steps is None else max_steps) if ledger.lanes else 0
        self._config = config
        self._lanes, self._named = list(ledger.lanes.values()), ledger.lanes
        self._mix_rule = rule_for(config.curriculum, "mix")
        self._supplied = list(self._lanes)  # those not known to have run out of examples
        self._picked, self._counters, self._journal = ledger.picked, ledger.counters, ledger.journal
        self._decisions = decisions
        self._snapshot = ledger.snapshot

    @property
    def finished(self) -> bool:
        return self._counters.data_ended or self._counters.sealed >= self.last_step

    @property
    def all_frozen(self) -> bool:
        frozen = self._counters.frozen
        wanted = any(lane.schedule.ends_at > frozen + 1 for lane in self._supplied)
        return frozen >= self.last_step or not wanted or self._counters.data_ended

    def replan(self) -> None:
        """Bring quotas and places up to date, after a change to the window or the loss of a place."""
        self._supplied = [lane for lane in self._lanes if lane in self._supplied or lane.has_supply()]
        for lane in self._lanes:
            lane.restock()
        for lane in self._lanes:
            while lane.shortfall > 0:
                self._give_up_quota(lane)
        while self._counters.frozen <= self._counters.served + self._config.max_staleness and not self.all_frozen:
            self._freeze()
        for lane in self._lanes:
            lane.reindex()

    def pick_from(self, lane: Lane) -> None:
        while not self.finished and (place := lane.pick()):
            self._picked.append(place)
            self._counters.owed -= lane.size if self._config.batch_tokens is None else place.tokens or 0

    def stream(self) -> None:
        if not self.finished and len(self._picked) >= (self._config.min_chunk_groups or math.inf):
            self._write_chunk()

    def seal(self) -> bool:
        """Seal the step that is being built, if it is whole."""
        counters = self._counters
        if self.finished or any(lane.state.quotas and lane.state.quotas[0] for lane in self._lanes):
            return False
        ends_data = counters.frozen <= counters.sealed + 1 and not any(lane.can_go_on() for lane in self._lanes)
        if counters.frozen == counters.sealed and not ends_data:
            return False
        if self._picked:
            self._write_chunk()
        counters.sealed += 1
        chunks = counters.chunks
        counters.frozen, counters.chunks, counters.data_ended = max(counters.frozen, counters.sealed), 0, ends_data
        counters.max_epochs = self._config.max_epochs if ends_data else None
        for lane in self._lanes:
            del lane.state.quotas[:1]
            lane.touch()
        self._decisions.append(SealStep(counters.sealed, chunks, ends_data, self._snapshot()))
        return True

    def _write_chunk(self) -> None:
        self._picked.sort(key=lambda place: place.key)
        for place in self._picked:
            self._named[place.env].count(place)
        group_ids = tuple(place.group_id for place in self._picked)
        self._decisions.append(WriteChunk(self._counters.sealed + 1, self._counters.chunks, group_ids))
        self._journal.entry.places.update((place.key, None) for place in self._picked)
        self._counters.chunks += 1
        self._picked.clear()

    def _freeze(self) -> None:
        counters, target = self._counters, self._config.batch_tokens or self._config.batch_size
        counters.frozen += 1  # first, since whether a lane has an example left can depend on the step
        turns = self._turns(counters.frozen)
        lane, shares = next(turns)
        if lane is None:
            counters.frozen -= 1
            return
        counters.owed += target
        for each in self._lanes:
            each.state.quotas.append(0)
            each.touch()
        correction = counters.owed - self._promised() - target
        room = target + max(-_MOST_CORRECTION * target, min(correction, _MOST_CORRECTION * target))
        while True:
            self._grant(lane, shares, -1)
            room -= self._cost(lane)
            lane, shares = next(turns)
            if lane is None:
                counters.owed = self._promised()  # a short step at the end of the data is not made up for
            if lane is None or room < self._cost(lane) / 2:
                return

    def _give_up_quota(self, lane: Lane) -> None:
        """The lane can draw no more. Its latest quota goes to another lane, or the step is that much shorter."""
        ahead = max(index for index, quota in enumerate(lane.state.quotas) if quota)
        lane.state.quotas[ahead] -= 1
        for each in self._lanes:
            each.touch()
        other, shares = next(self._turns(self._counters.sealed + 1 + ahead))
        if other:
            self._grant(other, shares, ahead)
            return
        self._counters.owed -= self._cost(lane)
        begun = ahead == 0 and (self._picked or self._counters.chunks)
        if not begun and not any(each.state.quotas[ahead] for each in self._lanes):
            self._counters.frozen -= 1  # later steps move up, which leaves their groups fresher
            for each in self._lanes:
                del each.state.quotas[ahead]

    def _turns(self, step: int) -> Iterator[tuple[Lane | None, mix.Shares]]:
        """The lane that is next, or None once there is none. The step's shares change only when a lane runs out."""
        while shares := mix.shares(self._supplied, step):
            shares = mix.adapted(shares, self._mix_rule, step) if self._mix_rule else shares
            while (lane := mix.next_lane(shares)).has_supply():
                yield lane, shares
            self._supplied.remove(lane)
            if not lane.examples.suspended and any(other.can_go_on() for other in self._supplied):
                message = f'"{lane.name}" has reached max_epochs. The other environments take over its share.'
                self._decisions.append(Warn(message))
        yield None, {}

    def _grant(self, lane: Lane, shares: mix.Shares, ahead: int) -> None:
        mix.charge(lane, shares)
        lane.state.quotas[ahead] += 1
        lane.restock()

    def _cost(self, lane: Lane) -> float:
        """What one of the lane's groups is expected to add to a step's size."""
        if self._config.batch_tokens is None:
            return lane.size
        if lane.state.measured:
            return max(lane.state.group_tokens, lane.size)
        return lane.size * self._config.batch_tokens / self._config.batch_size

    def _promised(self) -> float:
        return sum(sum(lane.state.quotas) * self._cost(lane) for lane in self._lanes)
