"""All the lanes and their places: the part of the scheduler that a snapshot holds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import msgspec

from contracts.config.scheduling import SchedulingConfig
from inflight_common.errors import ConfigError
from orchestrator.scheduling.core.curriculum.course import Course
from orchestrator.scheduling.core.curriculum.rules import rule_for
from orchestrator.scheduling.core.edits import adapt
from orchestrator.scheduling.core.events import Decision
from orchestrator.scheduling.core.examples import ExampleSampler
from orchestrator.scheduling.core.journal import FORMAT, Counters, Entry, Journal, LaneState, Place
from orchestrator.scheduling.core.lane import Lane, LaneSpec, SchedulingPolicy
from orchestrator.scheduling.core.slots import OpenGroup


class Ledger:
    def __init__(
        self, policy: SchedulingPolicy, specs: Sequence[LaneSpec], seed: int, stored: Entry, decisions: list[Decision]
    ) -> None:
        config = policy.config
        _check(config, specs, stored)
        self.counters = stored.counters or Counters()
        for spec in specs:
            unsealed = self.counters.frozen - self.counters.sealed
            stored.lanes.setdefault(spec.name, LaneState(spec.examples, quotas=[0] * unsealed))
        adapt(stored, config, specs, seed)
        self.journal = Journal(self.counters)
        self.lanes: dict[str, Lane] = {}
        self.picked: list[Place] = []  # the next chunk
        difficulty = rule_for(config.curriculum, "difficulty")
        for spec in specs:
            state, pools = stored.lanes[spec.name], spec.config.pools
            state.rows, state.code, state.conditions = spec.rows, spec.code, spec.conditions
            course = Course(spec.name, spec.levels, difficulty, stored, self.journal)
            examples = ExampleSampler(
                spec.name, state, pools, course, seed, config.max_epochs, stored, self.journal, decisions
            )
            self.lanes[spec.name] = Lane(spec, policy, state, examples, self.journal)
        self.journal.flush()  # nothing so far is news
        for place in sorted(filter(None, stored.places.values()), key=lambda place: place.key):
            if place.tokens is None:
                place.version = None
            if place.picked:
                self.picked.append(place)
            else:
                self.lanes[place.env].places[place.key] = place
        # The trainer stops only at a seal of `max_epochs` or more, so a higher one takes a step, if only an empty one.
        raised = (config.max_epochs or 0) > (self.counters.max_epochs or math.inf)
        if self.counters.data_ended and (raised or any(lane.can_go_on() for lane in self.lanes.values())):
            self.counters.data_ended = False

    def places(self) -> Iterable[Place]:
        return chain(self.picked, *(lane.places.values() for lane in self.lanes.values()))

    def snapshot(self) -> bytes:
        states = {name: lane.state for name, lane in self.lanes.items()}
        pools = {name: lane.examples.excluded for name, lane in self.lanes.items()}
        places: dict[int, Place | None] = {place.key: place for place in self.places()}
        failures = {name: lane.examples.failures for name, lane in self.lanes.items() if lane.examples.failures}
        drawn = {name: lane.examples.order.drawn for name, lane in self.lanes.items() if lane.state.edited}
        courses = {name: lane.examples.course for name, lane in self.lanes.items()}
        tallies = {name: course.tallies for name, course in courses.items() if course.tallies}
        streaks = {name: course.streaks for name, course in courses.items() if course.streaks}
        whole = Entry(FORMAT, self.counters, states, places, pools, failures, drawn, tallies, streaks)
        return msgspec.msgpack.encode(whole)

    def course_figures(self) -> dict[str, dict[str, float]]:
        figures: dict[str, dict[str, float]] = {}
        for name, lane in self.lanes.items():
            course = lane.examples.course
            figures[name] = {"progress_z": course.history().significance, "constant_examples": len(course.streaks)}
        return figures

    def gauges(self, open_groups: Mapping[int, OpenGroup]) -> dict[str, dict[str, int]]:
        gauges = {}
        for name, lane in self.lanes.items():
            sizes = lane.examples.pool_sizes
            gauges[name] = {
                **dict.fromkeys(("rollouts_inflight", "rollouts_waiting", "groups_scoring", "groups_ready"), 0),
                "epoch": lane.state.epoch,
                "pool_normal": lane.state.examples - sizes.total(),
                **{f"pool_{pool}": sizes[pool] for pool in ("easy", "hard", "unusable", "failing")},
            }
        for place in self.places():
            gauge, group = gauges[place.env], open_groups.get(place.group_id)
            if group is None:
                gauge["groups_ready"] += place.tokens is not None
            elif group.whole:
                gauge["groups_scoring"] += 1
            else:
                gauge["rollouts_inflight"] += len(group.running)
                gauge["rollouts_waiting"] += group.ticket.size - len(group.running) - len(group.queued)
        return gauges


def _check(config: SchedulingConfig, lanes: Sequence[LaneSpec], stored: Entry) -> None:
    try:
        config.check_lanes({spec.name: spec.config for spec in lanes})
    except ValueError as error:
        raise ConfigError(str(error)) from None
    for spec in lanes:
        if spec.examples < 1:
            raise ConfigError(f'"{spec.name}" has no training examples. Check its args.')
        state = stored.lanes.get(spec.name)
        assert not spec.levels or len(spec.levels.indices) == spec.examples
        assert not state or state.examples == spec.examples, "edited examples go through `move_examples` first"
