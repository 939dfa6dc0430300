"""One environment's part of the ledger: its places, and which of its finished groups a step may take.

Apart from a surplus, a lane has exactly as many places as its quotas add up to.
"""

import heapq
import math
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

from contracts.config.scheduling import LaneConfig, SchedulingConfig
from orchestrator.protocol.levels import Levels
from orchestrator.scheduling.core.examples import ExampleSampler
from orchestrator.scheduling.core.journal import Journal, LaneState, Place

_TOKEN_MEMORY = 64  # groups; answers grow and shrink as the model learns


@dataclass(frozen=True)
class LaneSpec:
    name: str
    examples: int
    config: LaneConfig
    rows: int = 0  # the version of its examples
    code: str = ""  # a digest of what its rewards depend on. If that changes, its scored groups run again.
    conditions: str = ""  # one of what decides if an example is usable. If that changes, the unusable are tried again.
    levels: Levels | None = None


class SchedulingPolicy(ABC):
    """Which of a lane's scored groups a step takes. It keeps no state, since a restart would lose it."""

    def __init__(self, config: SchedulingConfig) -> None:
        self.config = config

    @property
    def places_per_quota(self) -> float:
        """Above 1, a lane opens more groups than its steps will take."""
        return 1

    def rank(self, place: Place) -> int:
        """The scored group of the lowest rank is offered first, and among equals that of the earliest place."""
        return place.version or 0

    @abstractmethod
    def may_pick(self, lane: "Lane", place: Place) -> bool:
        """Whether the step that is being built takes the group on offer. If not, it waits for another to be scored."""


class Lane:
    def __init__(
        self, spec: LaneSpec, policy: SchedulingPolicy, state: LaneState, examples: ExampleSampler, journal: Journal
    ) -> None:
        config = policy.config
        self.name = spec.name
        self.schedule = spec.config.schedule
        self.share_limits = config.share_limits(spec.config)
        self.levels = spec.levels
        self.size = config.group_size(spec.config)
        self.filters = config.filters(spec.config)
        self.state = state
        self.examples = examples
        self.places: dict[int, Place] = {}  # by key, in rising order; a place leaves when it is picked
        self._config = config
        self._journal = journal
        self._policy = policy
        # Indexes of `places`. `reindex` derives them, and the other methods keep them up to date.
        self._unopened: list[int] = []  # a heap of keys
        self._ready: list[tuple[int, int]] = []  # a heap of the scored groups' turns
        self.opened_at = Counter[int]()  # groups by version

    @property
    def next_place(self) -> Place | None:
        """The first place that has no group yet."""
        return self.places[self._unopened[0]] if self._unopened else None

    @property
    def sealed_step(self) -> int:
        return self._journal.counters.sealed

    @property
    def shortfall(self) -> int:
        """Quota that no place stands behind. Negative with a surplus."""
        return sum(self.state.quotas) - len(self.places)

    def has_supply(self) -> bool:
        return self.shortfall < 0 or self.examples.peek() is not None

    def can_go_on(self) -> bool:
        """Whether a step that is not frozen yet could have a group of it."""
        return self.schedule.ends_at > self._journal.counters.frozen + 1 and self.has_supply()

    def last_legal_step(self, version: int) -> int:
        return version + 1 + self._config.max_staleness

    def restock(self) -> None:
        """Draw an example for each place that the quotas allow, while there are any."""
        wanted = math.ceil(sum(self.state.quotas) * self._policy.places_per_quota)
        while len(self.places) < wanted and (example := self.examples.draw()) is not None:
            group_id = self._new_id()
            self._keep(Place(group_id, self.name, group_id, example))

    def reindex(self) -> None:
        """Line the places up with the quotas. Due after either has changed, other than by a pick."""
        ends = [math.ceil(total * self._policy.places_per_quota) for total in accumulate(self.state.quotas)]
        self._unopened, self._ready, self.opened_at = [], [], Counter()
        ahead = 0
        for position, place in enumerate(self.places.values()):
            while ahead < len(ends) and position >= ends[ahead]:
                ahead += 1
            place.step = self.sealed_step + 1 + ahead if ahead < len(ends) else 0
            if place.version is None:
                self._unopened.append(place.key)
                continue
            self.opened_at[place.version] += 1
            if place.tokens is not None:
                self._ready.append(self._turn(place))
        heapq.heapify(self._ready)

    def has_room_at(self, version: int) -> bool:
        """Whether the next place may open at an older version: every group still fits by its last legal step."""
        place, last_step = self.next_place, self.last_legal_step(version)
        if not place or place.step > last_step:
            return False
        free_places = -1
        for step, quota in enumerate(self.state.quotas, self.sealed_step + 1):
            free_places += quota - self.opened_at[step - 1 - self._config.max_staleness]
            if step >= last_step and free_places < 0:
                return False
        return True

    def open(self, version: int) -> Place:
        place = self.places[heapq.heappop(self._unopened)]
        place.version = version
        self.opened_at[version] += 1
        return place

    def accept(self, place: Place, tokens: int) -> None:
        place.tokens = tokens
        self._keep(place)
        heapq.heappush(self._ready, self._turn(place))
        self.state.measured = min(self.state.measured + 1, _TOKEN_MEMORY)
        self.state.group_tokens += (tokens - self.state.group_tokens) / self.state.measured
        self.touch()

    def count(self, place: Place) -> None:
        """Tell the curriculum of a scored group as it leaves the ledger. Until then, a rewind could run it again."""
        if place.outcome and place.version is not None:
            self.examples.course.count(place.example, place.outcome, place.version)

    def replace(self, place: Place) -> bool:
        """Hand the place to the next example. If there is none it is given up, and False returned."""
        example = self.examples.draw()
        if example is None:
            self.remove(place)
            return False
        if place.version is not None:
            self.opened_at[place.version] -= 1
            heapq.heappush(self._unopened, place.key)
        self._keep(Place(place.key, self.name, self._new_id(), example, place.replacements, place.step))
        return True

    def remove(self, place: Place) -> None:
        del self.places[place.key]
        self._journal.entry.places[place.key] = None

    def pick(self) -> Place | None:
        """The next group for the step that is being built, if it may have one now."""
        if not self._ready or not self.state.quotas or not self.state.quotas[0]:
            return None
        place = self.places[self._ready[0][1]]
        assert place.version is not None, "a scored group has a version"
        if not self._policy.may_pick(self, place):
            return None
        heapq.heappop(self._ready)
        del self.places[place.key]
        place.picked = True
        self._journal.entry.places[place.key] = place
        self.opened_at[place.version] -= 1
        self.state.quotas[0] -= 1
        self.touch()
        return place

    def touch(self) -> None:
        self._journal.entry.lanes[self.name] = self.state

    def _turn(self, place: Place) -> tuple[int, int]:
        return self._policy.rank(place), place.key

    def _keep(self, place: Place) -> None:
        self.places[place.key] = self._journal.entry.places[place.key] = place

    def _new_id(self) -> int:
        self._journal.counters.next_id += 1
        return self._journal.counters.next_id - 1
