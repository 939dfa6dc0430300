"""All the lanes and their places: the part of the scheduler that a snapshot holds."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import msgspec

from contracts.config.scheduling import SchedulingConfig
from contracts.errors import ConfigError
from orchestrator.scheduling.events import Decision
from orchestrator.scheduling.examples import Examples
from orchestrator.scheduling.journal import FORMAT, Entry, Journal, LaneState, Place, Progress
from orchestrator.scheduling.lane import Lane, LaneSpec
from orchestrator.scheduling.policies import load_policy
from orchestrator.scheduling.slots import OpenGroup


class Ledger:
    def __init__(
        self, config: SchedulingConfig, specs: Sequence[LaneSpec], seed: int, stored: Entry, decisions: list[Decision]
    ) -> None:
        _check(config, specs, stored)
        self.progress = stored.progress or Progress()
        self.journal = Journal(self.progress)
        self.lanes: dict[str, Lane] = {}
        self.picked: list[Place] = []  # the next chunk
        policy = load_policy(config)
        unsealed = self.progress.frozen - self.progress.sealed
        for spec in specs:
            state = stored.lanes.get(spec.name) or LaneState(spec.examples, quotas=[0] * unsealed)
            examples = Examples(spec.name, state, spec.config.pools, seed, config.max_epochs, self.journal, decisions)
            for example, pool in stored.pools.get(spec.name, {}).items():
                examples.move(example, pool)
            self.lanes[spec.name] = Lane(spec, policy, state, examples, self.journal)
        self.journal.flush()  # nothing so far is news
        for place in sorted(filter(None, stored.places.values()), key=lambda place: place.key):
            if place.tokens is None:
                place.version = None
            if place.picked:
                self.picked.append(place)
            else:
                self.lanes[place.env].places[place.key] = place
        if self.progress.data_ended and any(lane.has_supply() for lane in self.lanes.values()):
            self.progress.data_ended = False  # there are more epochs now, or another lane

    def places(self) -> Iterable[Place]:
        return chain(self.picked, *(lane.places.values() for lane in self.lanes.values()))

    def snapshot(self) -> bytes:
        states = {name: lane.state for name, lane in self.lanes.items()}
        pools = {name: lane.examples.aside for name, lane in self.lanes.items()}
        places: dict[int, Place | None] = {place.key: place for place in self.places()}
        return msgspec.msgpack.encode(Entry(FORMAT, self.progress, states, places, pools))

    def gauges(self, open_groups: Mapping[int, OpenGroup]) -> dict[str, dict[str, int]]:
        gauges = {}
        for name, lane in self.lanes.items():
            sizes = lane.examples.pool_sizes
            gauges[name] = {
                **dict.fromkeys(("rollouts_inflight", "rollouts_waiting", "groups_scoring", "groups_ready"), 0),
                "epoch": lane.state.epoch,
                "pool_normal": lane.state.examples - sizes.total(),
                **{f"pool_{pool}": sizes[pool] for pool in ("easy", "hard", "unusable")},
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
    counts = {spec.name: spec.examples for spec in lanes}
    for name, count in counts.items():
        if count < 1:
            raise ConfigError(f'"{name}" has no training examples. Check its args.')
    for name, state in stored.lanes.items():
        if counts.get(name) != state.examples:
            raise ConfigError(
                f'this run began with {state.examples} examples of "{name}", and now has {counts.get(name, "none")}, '
                "so its place in the data is lost. Restore them, or set another output_dir."
            )
