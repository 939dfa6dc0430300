"""Waits out an environment's outage, as of its judge or its server, so that no retry and no example is spent on it.

An error that looks like an outage may also be one example's own, as with a dead link in its task. The others tell
which: it is the example's once more groups have been scored since it first failed than are failing beside it.
Where only a few fail and no other is running, one is soon given up, and the group that takes its place tells.
"""

import math
import random
from dataclasses import dataclass, field
from typing import Literal

from loguru import logger

from inflight_common.runtime.vitals import vitals
from inflight_common.text import printable
from orchestrator.protocol.messages import Failed
from orchestrator.scheduling.core.events import Ticket

_FIRST_BACKOFF_S = 1.0
_MAX_BACKOFF_S = 30.0
_WOKEN_BY_A_SUCCESS = 2  # so that all are back within a few rounds, and yet no crowd meets a service that just came up
_FIRST_NOTICE_S = 2.0
_LEAST_NOTICE_INTERVAL_S = 30.0
_DOUBTFUL_SHARE = 0.1  # of the timeout
_SUSPECTED_TIMEOUT_S = 60.0  # errors that name no outage may as well be a bug, which no wait mends


class OutageTooLongError(Exception):
    pass


@dataclass(slots=True)
class _Waiting:
    """A group that has met the outage."""

    ticket: Ticket
    since_s: float
    scored_before: int  # groups of its environment
    backoff_s: float = _FIRST_BACKOFF_S
    due_s: float = math.inf  # while it is being tried
    failures: list[Failed] = field(default_factory=list)  # what is to be tried again


class Outage:
    """Of one environment's training groups, or of its evaluation's. It has no clock of its own."""

    def __init__(self, env: str, timeout_s: float, enough_examples: int) -> None:
        """When `enough_examples` examples fail at once, the fault is not theirs."""
        self.timeout_s = timeout_s
        self.scored = 0
        self.suspected = False  # so many groups have failed that any error counts as an outage, until one is scored
        self.env = env
        self._enough_examples = enough_examples
        self._waiting: dict[int, _Waiting] = {}
        self._given_up: set[int] = set()  # examples that waited in vain, since a group was last scored
        self._recovered_s = -math.inf  # when a group that had waited last got through
        self.began_s: float | None = None  # once it has been announced
        self._notice_s = 0.0

    def classify(self, ticket: Ticket, failure: Failed, now_s: float) -> Literal["wait", "give_up"] | None:
        """None if the failure is not put down to an outage. After "wait", `due` gives it back in a while."""
        if not self.timeout_s or failure.kind not in ("error", "timeout", "scoring_retry"):
            return None
        if not (failure.unreachable or self.suspected):
            return None
        group = self._waiting.setdefault(failure.group_id, _Waiting(ticket, now_s, self.scored))
        if failure.kind == "scoring_retry" or self.scored - group.scored_before >= len(self._waiting):
            return None
        timeout_s = self.timeout_s if failure.unreachable else min(self.timeout_s, _SUSPECTED_TIMEOUT_S)
        in_doubt = self._is_in_doubt(ticket)
        left_s = max(group.since_s, self._recovered_s) + timeout_s * (_DOUBTFUL_SHARE if in_doubt else 1) - now_s
        if left_s <= 0:
            if not in_doubt and (self.suspected or self._has_hit(2)):
                raise OutageTooLongError(f"{self.env} has been failing for {timeout_s:g} s")
            if not ticket.retried:
                self._given_up.add(ticket.example)
            return "give_up"
        if not group.failures:
            group.due_s = now_s + min(left_s, group.backoff_s * random.uniform(0.5, 1))
            group.backoff_s = min(2 * group.backoff_s, _MAX_BACKOFF_S)
        group.failures.append(failure)
        if now_s - group.since_s >= _FIRST_NOTICE_S:
            self._announce(failure, timeout_s, now_s)
        return "wait"

    @property
    def is_waited_for(self) -> bool:
        return bool(self._waiting)

    def holds(self, group_id: int) -> bool:
        return group_id in self._waiting and bool(self._waiting[group_id].failures)

    def due(self, now_s: float) -> list[Failed]:
        if self.began_s is not None:
            vitals.note_wait(f'the outage of "{self.env}" to end', self.began_s)
        return [each for key, group in self._waiting.items() if group.due_s <= now_s for each in self.release(key)]

    def release(self, group_id: int) -> list[Failed]:
        if not (group := self._waiting.get(group_id)):
            return []
        failures, group.failures, group.due_s = group.failures, [], math.inf
        return failures

    def closed(self, group_id: int, scored: bool, now_s: float) -> None:
        waited = self._waiting.pop(group_id, None)
        if scored:
            self.scored, self.suspected = self.scored + 1, False
            self._given_up.clear()
        if scored and waited:
            self._recovered_s = now_s
            asleep = (group for group in self._waiting.values() if now_s < group.due_s < math.inf)
            for _, group in zip(range(_WOKEN_BY_A_SUCCESS), asleep, strict=False):
                group.due_s = now_s
        if self.began_s is not None and not self._waiting:
            if scored:
                logger.info("{} is back after {:.0f} s", self.env, now_s - self.began_s)
            self.began_s = None

    def _is_in_doubt(self, ticket: Ticket) -> bool:
        """Whether another example in the group's place would tell more than waiting. An evaluation has no other."""
        if ticket.evaluation is not None or self.suspected:
            return False
        if ticket.retried:
            return not self._has_hit(1)
        return not (self._given_up or self._has_hit(self._enough_examples))

    def _has_hit(self, least: int) -> bool:
        """Whether so many examples have met the outage. Those that failed before while others worked don't count."""
        examples = set(self._given_up)
        for group in self._waiting.values():
            if len(examples) >= least:
                break
            if not group.ticket.retried:
                examples.add(group.ticket.example)
        return len(examples) >= least

    def _announce(self, failure: Failed, timeout_s: float, now_s: float) -> None:
        if self.began_s is None:
            self.began_s = min(group.since_s for group in self._waiting.values())
        elif now_s < self._notice_s:
            return
        self._notice_s = now_s + max(_LEAST_NOTICE_INTERVAL_S, now_s - self.began_s)
        logger.warning(
            "{} seems to be down, for {:.0f} s so far. Its groups wait for up to {:g} s. The latest failure was {}",
            *(self.env, now_s - self.began_s, timeout_s, printable(failure.summary)),
        )
