"""Tells a host that can't run an environment, as for want of Docker, from an environment that fails everywhere."""

from collections import Counter
from dataclasses import dataclass, field

from orchestrator.protocol.messages import Failed

_FAILING_GROUPS = 3
_ALTERNATIONS = 4  # as an outage begins, a few groups are still scored elsewhere


@dataclass
class FailureRun:
    """One environment's failures on one host, since it last scored a group there."""

    _scored: int  # groups on all hosts, at the latest failure
    _alternations: int = 0  # failures that came after another host's success
    _attempts: Counter[tuple[int, int]] = field(default_factory=Counter)  # by group and rollout
    _failing: set[int] = field(default_factory=set)  # groups with a rollout that failed twice

    def blames_host(self, failure: Failed, scored: int, open_groups: int) -> bool:
        """Whether most of what the host tries keeps failing, while other workers keep succeeding."""
        self._alternations, self._scored = self._alternations + (scored > self._scored), scored
        for index in failure.indices:
            self._attempts[failure.group_id, index] += 1
            if self._attempts[failure.group_id, index] > 1:
                self._failing.add(failure.group_id)
        return self._alternations >= _ALTERNATIONS and len(self._failing) >= max(_FAILING_GROUPS, open_groups / 2)
