"""Bugs put into the scheduler on purpose, to show that the audit notices."""

import inspect
import sys
import textwrap
from dataclasses import dataclass
from unittest.mock import patch

from orchestrator.scheduling.core import mix
from orchestrator.scheduling.core.curriculum.course import Course
from orchestrator.scheduling.core.lane import Lane
from orchestrator.scheduling.core.slots import Slots
from orchestrator.scheduling.policies.reserve import Reserve
from testkit.scheduling.audit import Violation
from testkit.scheduling.world import World


@dataclass(frozen=True)
class Bug:
    description: str
    promise: str  # the one that it breaks
    owner: object
    function: str
    right: str
    wrong: str

    def first_caught(self, seeds=range(500)):
        """The first seed that exposes the bug, and what it violated. None if no seed does."""
        original = getattr(self.owner, self.function)
        source = textwrap.dedent(inspect.getsource(original))
        assert source.count(self.right) == 1, f"{self.function} has changed, so this bug has to be written anew"
        defined = {}
        exec(source.replace(self.right, self.wrong), vars(sys.modules[original.__module__]), defined)
        with patch.object(self.owner, self.function, defined[self.function]):
            for seed in seeds:
                try:
                    World(seed).run()
                except Violation as violation:
                    return seed, violation
        return None


BUGS = [
    Bug("a discarded group keeps its slots", "cap", Slots, "cancel", "list(group.running)", "[]"),
    Bug(
        "a step leaves one place too few for older groups",
        "bound",
        Reserve,
        "may_pick",
        "free_places = -1",
        "free_places = 0",
    ),
    Bug("a fraction of a share is not carried over", "shares", mix, "charge", "credit -= 1", "credit = 0"),
    Bug("a scored group is not journaled", "accounting", Lane, "accept", "self._keep(place)", "pass"),
    Bug("a tally is not journaled", "curriculum", Course, "count", "self._journal.entry.tallies", "{}"),
    Bug(
        "a failed group's place is not given back",
        "progress",
        Lane,
        "replace",
        "heapq.heappush(self._unopened, place.key)",
        "pass",
    ),
]
