"""Tells a host that can't run an environment, as for want of Docker, from an environment that fails everywhere."""

from collections import Counter
from dataclasses import dataclass, field

from orchestrator.protocol.messages import Failed

_FAILING_GROUPS = 3


@dataclass
class FailureRun:
    """One environment's failures on one host, since it last scored a group there."""

    scored_elsewhere: int  # groups, when they began
    _attempts: Counter[tuple[int, int]] = field(default_factory=Counter)  # by group and rollout
    _failing: set[int] = field(default_factory=set)  # groups with a rollout that failed twice

    def blames_host(self, failure: Failed, scored: int, open_groups: int) -> bool:
        """Whether most of what the host tries keeps failing, though other workers have succeeded meanwhile."""
        for index in failure.indices:
            self._attempts[failure.group_id, index] += 1
            if self._attempts[failure.group_id, index] > 1:
                self._failing.add(failure.group_id)
        return scored > self.scored_elsewhere and len(self._failing) >= max(_FAILING_GROUPS, open_groups / 2)
