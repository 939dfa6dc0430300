"""The scheduler's promises, checked from outside: the audit sees only events and decisions, and keeps its own books."""

from collections import Counter
from fractions import Fraction
from itertools import pairwise

from msgspec.structs import replace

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
    VersionServed,
    WriteChunk,
)
from orchestrator.scheduling.core.journal import merge

_UNUSED = ("failed", "unusable")  # fates of a group that don't use up its example


class Violation(AssertionError):
    def __init__(self, promise, detail):
        super().__init__(f"{promise}: {detail}")
        self.promise = promise


def require(holds, promise, detail):
    if not holds:
        raise Violation(promise, detail)


def weight_at(lane, step):
    """Exact, and worked out apart from the scheduler."""
    if not isinstance(points := lane.config.weight, list):
        return Fraction(points)
    weight = Fraction(points[0][1])
    for (first, start), (last, end) in pairwise(points):
        weight += Fraction(end - start) * min(max(Fraction(step - first, last - first), 0), 1)
    return weight


class Audit:
    def __init__(self):
        self.facts = []  # (kind, ticket), as far as the journal has them
        self.chunks, self.trained, self.sealed = [], {}, 0
        self.data_ended = False
        self.owed = Counter()  # groups, by lane: its least shares of the sealed steps, less what it got
        self.excess = Counter()  # what it got, less its greatest shares
        self.lanes, self.most_epochs = {}, 0
        self.latecomers = set()  # examples that may have missed epochs: added, or left out for a while
        self.ever_opened, self.ever_set_aside, self.ever_failed = set(), set(), set()
        self.reconfigured = self.may_evict = False

    def start(self, setup, facts_kept, moved=None):
        """A process starts, with the first `facts_kept` facts left in its journal. `moved` is of the first lane."""
        self.setup, self.config = setup, setup.config
        before, self.lanes = self.lanes, {lane.name: lane for lane in setup.lanes}
        self.may_evict |= self.config.policy == "oversample"
        self.most_epochs = max(self.most_epochs, self.config.max_epochs or 0)
        del self.facts[facts_kept:]
        if moved:
            self._move_rows(setup.lanes[0], moved)
        self.facts = [fact for fact in self.facts if self._outlasts_edits(*fact, before)]
        self.closed = {ticket.group_id for _, ticket in self.facts}
        gone = {ticket.group_id for kind, ticket in self.facts if kind != "scored"} | self.trained.keys()
        self.held = {ticket.group_id: ticket for _, ticket in self.facts if ticket.group_id not in gone}
        self.unusable = {(ticket.env, ticket.example) for kind, ticket in self.facts if kind == "unusable"}
        self.served, self.spare, self.set_aside, self.failed = None, None, set(), set()
        self.open, self.scoring, self.failures = {}, set(), Counter()
        self.running, self.unstarted = {}, {}  # sets of indices, by group
        self.inflight, self.evals_owed, self.starts = Counter(), Counter(), {}

    def _move_rows(self, lane, moved):
        def now(env, example):
            return moved[example] if env == lane.name and example >= 0 else example

        self.facts = [(kind, replace(each, example=now(each.env, each.example))) for kind, each in self.facts]
        self.latecomers = {(env, now(env, example)) for env, example in self.latecomers}
        self.ever_failed = {(env, now(env, example)) for env, example in self.ever_failed}
        self.latecomers.update((lane.name, added) for added in set(range(lane.examples)).difference(moved))

    def _outlasts_edits(self, kind, ticket, before):
        if ticket.env not in self.lanes:
            return False
        old, new = before[ticket.env], self.lanes[ticket.env]
        if kind == "unusable":
            return old.conditions == new.conditions
        evicted = any(fate == "evicted" and each.group_id == ticket.group_id for fate, each in self.facts)
        gone = ticket.group_id in self.trained or evicted
        return kind != "scored" or gone or (old.code == new.code and ticket.example >= 0)

    def observe(self, event, decisions, scheduler, now_s):
        discards = {each.ticket.group_id: each.reason for each in decisions if type(each) is DiscardGroup}
        facts = len(self.facts)
        self._event(event, discards)
        for decision in decisions:
            kind = type(decision)
            if kind is StartRollout:
                self._started(decision.ticket, decision.index, now_s)
            elif kind is ScoreGroup:
                self._scoring(decision.ticket.group_id)
            elif kind is DiscardGroup:
                self._discarded(decision.ticket, decision.reason)
            elif kind is WriteChunk:
                self._chunk(decision)
            elif kind is SealStep:
                self._seal(decision)
        if len(self.facts) > facts or any(type(each) in (WriteChunk, SealStep) for each in decisions):
            require(type(decisions[0]) is Record, "accounting", "a lasting change is not recorded first")
        inflight = self.inflight.total()
        require(scheduler.inflight == inflight, "cap", "a slot has leaked, or was given back twice")
        require(scheduler.held_groups() == self.held.keys(), "accounting", "scored groups were lost or invented")
        if inflight < self.config.slots:
            waiting = [self.open[group].env for group, left in self.unstarted.items() if left]
            waiting += self.evals_owed
            require(not any(self._admits(env) for env in waiting), "progress", "a rollout waits beside a free slot")

    def check_gauges(self, scheduler):
        expected = Counter((ticket.env, "groups_ready") for ticket in self.held.values())
        for group, ticket in self.open.items():
            if group in self.scoring:
                expected[ticket.env, "groups_scoring"] += group >= 0
            elif group >= 0:
                running = len(self.running[group])
                expected[ticket.env, "rollouts_inflight"] += running
                expected[ticket.env, "rollouts_waiting"] += ticket.size - running - len(self.unstarted[group])
        for env, gauges in scheduler.gauges().items():
            for name in ("groups_ready", "groups_scoring", "rollouts_inflight", "rollouts_waiting"):
                require(gauges[name] == expected[env, name], "accounting", f"the gauge {name} is wrong")
        require((scheduler.idle_reason is None) == (scheduler.inflight == self.config.slots), "cap", "idle_reason")

    def finish(self, scheduler):
        failing = {name: gauges["pool_failing"] for name, gauges in scheduler.gauges().items()}
        require(not self.open and not self.evals_owed and not self.held, "accounting", "groups were left over")
        require(self.sealed == self.setup.max_steps or self.data_ended, "progress", "the run ended early")
        fates = {each.group_id: (each.env, each.example) for kind, each in self.facts if kind not in _UNUSED}
        uses = Counter(fates.values())
        drained = self.data_ended and self.sealed != self.setup.max_steps
        lowered = self.most_epochs > (self.config.max_epochs or 0)
        for name, lane in self.lanes.items():
            usable = {(name, each) for each in range(lane.examples)} - self.unusable
            counts = [uses[each] for each in usable - self.latecomers] or [self.most_epochs]
            most = max(uses[each] for each in usable)
            require(most <= (self.most_epochs or most), "accounting", "an example ran too often")
            passes_over = lane.config.pools or self.config.adapts_difficulty
            if passes_over or (name in self.ever_set_aside and (name in self.set_aside or not drained)):
                continue  # it may still owe examples that it had drawn
            if drained and weight_at(lane, self.sealed + 1):
                require(min(counts) >= self.config.max_epochs, "accounting", "an example was skipped")
                unused = {each for each in usable - self.failed if not uses[each]}
                require(lowered or not unused, "accounting", "an example was lost")
                left_out = sum(not uses[each] for each in usable & self.failed)
                require(lowered or left_out <= failing[name], "accounting", "an example was lost unsaid")
            elif not self.may_evict and not self.reconfigured:
                spread = [uses[each] for each in usable - self.latecomers - self.ever_failed] or [0]
                require(max(spread) - min(spread) <= 1, "accounting", "an example was skipped or repeated")

    def _event(self, event, discards):
        kind = type(event)
        group = getattr(event, "group_id", None)
        if kind is VersionServed:
            self.served = max(event.version, self.served or 0)
        elif kind is OlderVersionSpare:
            self.spare = event.version
        elif kind is EvalRequested:
            self.evals_owed[event.env] += event.examples
        elif kind is LaneSetAside:
            self.set_aside.add(event.env)
            self.ever_set_aside.add(event.env)
            self.reconfigured = True
        elif group not in self.open:
            return
        elif kind is RolloutEnded:
            self._stopped(group, {event.index})
        elif kind is RolloutsFailed:
            self.scoring.discard(group)
            self._stopped(group, set(event.indices))
            self.unstarted[group].update(event.indices)
            self.failures.update((group, index) for index in event.indices if event.charged)
            spent = event.final or any(self.failures[group, index] > self.config.max_retries for index in event.indices)
            require(spent == (discards.get(group) == "failed"), "accounting", "the retry budget is not kept")
            if spent and group >= 0:
                example = self.open[group].env, self.open[group].example
                if example in self.ever_failed:
                    self.latecomers.add(example)
                self.ever_failed.add(example)
                self.failed.add(example)
        elif kind is ExampleUnusable:
            require(discards.get(group) == "unusable", "accounting", "an unusable group goes on")
        elif kind is GroupScored and discards.get(group) == "constant":
            constant = len(set(event.rewards)) == 1 and not event.teaches
            require(constant, "accounting", "a group that teaches was filtered")
        elif kind is GroupScored:
            ticket = self._close(group)
            if group >= 0:
                self.held[group] = ticket
                self.facts.append(("scored", ticket))

    def _admits(self, env):
        limits = self.lanes[env].config if env in self.lanes else None
        if limits is None:
            return True
        return not limits.max_rollouts_per_s and self.inflight[env] < (limits.max_inflight_rollouts or 10**9)

    def _started(self, ticket, index, now_s):
        group, env = ticket.group_id, ticket.env
        may_start = self.served is not None or ticket.evaluation is not None
        require(may_start, "bound", "a training rollout started before any version was served")
        if group not in self.open:
            self._opened(ticket)
        require(index in self.unstarted[group], "accounting", "a rollout started twice")
        if group >= 0:
            first = [*self.evals_owed, *(self.open[g].env for g, left in self.unstarted.items() if g < 0 and left)]
            require(not any(map(self._admits, first)), "progress", "training took a slot before an evaluation")
        self.unstarted[group].remove(index)
        self.running[group].add(index)
        self.inflight[env] += 1
        require(self.inflight.total() <= self.config.slots, "cap", "too many rollouts are in flight")
        if env in self.lanes:
            limits = self.lanes[env].config
            require(self.inflight[env] <= (limits.max_inflight_rollouts or 10**9), "cap", "a lane is over its cap")
            if rate := limits.max_rollouts_per_s:
                starts = self.starts.setdefault(env, [])
                for count, since_s in enumerate(reversed(starts[-4:]), 1):
                    require(count <= rate * (now_s - since_s + 0.051), "cap", "a lane is over its rate")
                starts.append(now_s)

    def _opened(self, ticket):
        group = ticket.group_id
        require(group not in self.closed, "accounting", "a group id was used again")
        if ticket.evaluation is None:
            require(
                ticket.version in (self.served, self.spare), "bound", "a group opened on a version that is not served"
            )
            in_window = max(ticket.version, self.sealed) < ticket.step <= ticket.version + 1 + self.config.max_staleness
            require(in_window, "bound", "a group is meant for a step that can't take it")
            require(ticket.env not in self.set_aside, "shares", "a lane that is set aside opened a group")
            again = (ticket.env, ticket.example) in self.unusable and group not in self.ever_opened
            require(not again, "accounting", "an unusable example was drawn again")
            half_open = [self.open[other].env for other, left in self.unstarted.items() if left]
            require(not any(map(self._admits, half_open)), "progress", "a group opened before the last was filled")
            self.ever_opened.add(group)
        else:
            self.evals_owed -= Counter([ticket.env])
        self.open[group], self.running[group], self.unstarted[group] = ticket, set(), set(range(ticket.size))

    def _stopped(self, group, indices):
        self.inflight[self.open[group].env] -= len(self.running[group] & indices)
        self.running[group] -= indices

    def _close(self, group):
        self._stopped(group, set(self.running[group]))
        del self.running[group], self.unstarted[group]
        self.scoring.discard(group)
        self.closed.add(group)
        return self.open.pop(group)

    def _scoring(self, group):
        whole = not self.running[group] and not self.unstarted[group]
        require(whole and group not in self.scoring, "accounting", "a group is scored early, or twice")
        self.scoring.add(group)

    def _discarded(self, ticket, reason):
        group = ticket.group_id
        require(reason != "evicted" or self.may_evict, "bound", "a group outlived its last legal step")
        if group in self.open:
            self._close(group)
        else:
            require(self.held.pop(group, None) and reason == "evicted", "accounting", "a group is discarded twice")
        if group >= 0:
            self.facts.append((reason, ticket))
            if reason == "unusable":
                self.unusable.add((ticket.env, ticket.example))
                self.latecomers.add((ticket.env, ticket.example))

    def _chunk(self, chunk):
        require((chunk.step, chunk.index) == (self.sealed + 1, len(self.chunks)), "accounting", "chunks out of turn")
        for group in chunk.group_ids:
            require(group in self.held, "accounting", "a group is trained twice, or was never scored")
            ticket = self.trained[group] = self.held.pop(group)
            require(0 <= chunk.step - 1 - ticket.version <= self.config.max_staleness, "bound", "a group is too stale")
        self.chunks.append(chunk.group_ids)

    def _seal(self, seal):
        require((seal.step, seal.chunks) == (self.sealed + 1, len(self.chunks)), "accounting", "seals out of turn")
        require(self.chunks or seal.ends_data, "progress", "an empty step")
        tickets = [self.trained[group] for chunk in self.chunks for group in chunk]
        sizes = [ticket.size for ticket in tickets]
        self.sealed, self.chunks, self.data_ended = seal.step, [], seal.ends_data
        config = self.config
        if config.batch_tokens is None and all(lane.config.rollouts_per_example is None for lane in self.setup.lanes):
            short = config.max_epochs is not None and sum(sizes) < config.batch_size
            require(sum(sizes) == config.batch_size or short, "shares", "a batch has the wrong size")
        if config.curriculum and not (self.reconfigured or self.may_evict):
            self._check_tallies(merge([seal.position]).tallies)
        if config.max_epochs is not None or self.reconfigured:
            return
        if config.batch_tokens is None:
            drift = sum(ticket.size for ticket in self.trained.values()) - self.sealed * config.batch_size
            largest = max(config.group_size(lane.config) for lane in self.setup.lanes)
            require(abs(drift) <= largest / 2, "shares", "batch_size is not met on average")
        counts = Counter(ticket.env for ticket in tickets)
        weights = {name: weight_at(lane, seal.step) for name, lane in self.lanes.items()}
        most = 1 + (config.adapts_mix or any(isinstance(lane.config.weight, list) for lane in self.setup.lanes))
        for name, weight in weights.items():
            require(weight or not counts[name], "shares", f"{name} is in a step in which its weight is 0")
            due = len(tickets) * weight / sum(weights.values())
            floor, ceiling = config.share_limits(self.lanes[name].config) if config.adapts_mix else (1, 1)
            self.owed[name] += due * Fraction(floor) - counts[name]
            self.excess[name] += counts[name] - due * Fraction(ceiling)
            off = max(self.owed[name], self.excess[name])
            require(off < most, "shares", f"{name} is {most} or more groups away from its share")

    def _check_tallies(self, tallies):
        """Whatever crashes there were, each group that has left counts once, at its level."""
        counted = [*self.trained.values(), *(ticket for kind, ticket in self.facts if kind == "constant")]
        expected = Counter((ticket.env, None) for ticket in counted)
        expected.update((each.env, levels[each.example]) for each in counted if (levels := self.lanes[each.env].levels))
        found = {(env, level): tally.groups for env, own in tallies.items() for level, tally in own.items()}
        require(found == expected, "curriculum", "a group was counted twice, or not at all")
