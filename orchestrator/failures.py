"""What a failure costs: who is charged with it, how it is counted and shown, and when an environment is given up."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path

from loguru import logger

from contracts.config.orchestrator import OrchestratorConfig
from contracts.errors import RunError
from contracts.secrets import redact
from contracts.text import printable
from orchestrator.reporting.meter import Meter
from orchestrator.scheduling.events import Ticket
from orchestrator.workers import archive
from orchestrator.workers.activity import WHOLE_GROUP
from orchestrator.workers.messages import Failed
from orchestrator.workers.process import Death

_COUNTED_AS = {"error": "failures", "timeout": "timeouts", "scoring_retry": "scoring_retries"}
_WARNING_INTERVAL_S = 30
_SKIPS_SHOWN = 20
_DEATHS_BY_CHANCE = 2
_FAILURES_REMEMBERED = 4096


@dataclass(slots=True)
class _Record:
    number: int  # in the order in which its environment's training groups opened
    latest: Failed | None = None
    deaths_seen: Counter[int] = field(default_factory=Counter)  # by rollout


class FailurePolicy:
    def __init__(self, config: OrchestratorConfig, meter: Meter, logs: Path) -> None:
        self._config = config
        self._meter = meter
        self._archive = logs / archive.FAILURES
        self._trained = {env.label: env for env in config.env}  # but for those set aside
        self._open: dict[int, _Record] = {}
        self._opened: Counter[str] = Counter()
        remembered = _FAILURES_REMEMBERED + config.max_failed_groups
        self._replaced: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=remembered))  # their numbers
        self._skipped: Counter[str] = Counter()
        self._warned_at: dict[str, float] = {}

    def opened(self, ticket: Ticket) -> None:
        self._opened[ticket.env] += ticket.evaluation is None
        self._open[ticket.group_id] = _Record(self._opened[ticket.env])

    def note(self, ticket: Ticket, failure: Failed) -> None:
        env, summary = ticket.env, printable(" ".join(failure.summary.split()))
        logger.debug("{}: {}\n{}", env, summary, printable(failure.traceback))
        if failure.kind != "scoring_retry":
            self._open[ticket.group_id].latest = failure
        if ticket.evaluation is None and failure.kind in _COUNTED_AS:
            self._meter.count(env, _COUNTED_AS[failure.kind], len(failure.indices))
        if failure.kind == "too_long":
            self._skipped[env] += 1
            if self._skipped[env] <= _SKIPS_SHOWN:
                rest = f" Any more are only listed in {self._archive}." if self._skipped[env] == _SKIPS_SHOWN else ""
                logger.warning("{}: skipping {}{}", env, summary, rest)
        elif failure.kind in ("error", "timeout") and self._may_warn(env):
            logger.warning("{}: a rollout failed, and is not trained on: {} (see {})", env, summary, self._archive)

    def blame(self, death: Death, lost: Mapping[Ticket, Set[int]]) -> dict[Ticket, Failed]:
        """The lost rollouts that are charged with a worker's death. The others run again for free.

        If the code of just one was running, it is the culprit. Otherwise being there once or twice is chance.
        """
        if death.kind == "blameless":
            return {}
        tickets = {ticket.group_id: ticket for ticket in lost}
        named = [
            (ticket, lost[ticket] if index == WHOLE_GROUP else lost[ticket] & {index})
            for group_id, index in death.suspects
            if (ticket := tickets.get(group_id)) and (index == WHOLE_GROUP or index in lost[ticket])
        ]
        guilty: dict[Ticket, set[int]] = {}
        for ticket, indices in named or lost.items():
            seen = self._open[ticket.group_id].deaths_seen
            seen.update(indices)
            if found := {index for index in indices if len(named) == 1 or seen[index] > _DEATHS_BY_CHANCE}:
                guilty.setdefault(ticket, set()).update(found)
        return {ticket: self._charge(ticket, sorted(indices), death) for ticket, indices in guilty.items()}

    def closed(self, ticket: Ticket) -> Failed | None:
        """Returns the group's latest failure."""
        record = self._open.pop(ticket.group_id, None)
        return record.latest if record else None

    def gives_up(self, ticket: Ticket) -> bool:
        """A training group has used up its retries. Returns whether to set its environment aside.

        "In a row" is in the order of opening: failures end sooner than successes, and would otherwise bunch up.
        """
        env, record = ticket.env, self._open.get(ticket.group_id)
        if env not in self._trained or record is None or (failure := record.latest) is None:
            return False
        self._replaced[env].append(record.number)
        replaced, first, last = set(self._replaced[env]), record.number, record.number
        while first - 1 in replaced:
            first -= 1
        while last + 1 in replaced:
            last += 1
        if (in_a_row := last - first + 1) < self._config.max_failed_groups:
            return False
        message = printable(
            f'"{env}" failed {in_a_row} groups in a row (orchestrator.max_failed_groups). '
            f"The last was {failure.summary}\n{failure.traceback}".rstrip()
        )
        if self._trained.pop(env).on_failure == "stop" or not self._trained:
            raise RunError(message)
        logger.warning("{}\n{} is set aside until the run is started again: the others get its places.", message, env)
        return True

    def _charge(self, ticket: Ticket, indices: list[int], death: Death) -> Failed:
        failure = Failed(
            group_id=ticket.group_id,
            indices=indices,
            kind="timeout" if death.kind == "blocked" else "error",
            summary=f"the example at position {ticket.example}: it stopped its worker: {death.cause}",
            traceback=death.last_words,
        )
        where = {"position": ticket.example, "group_id": ticket.group_id}
        for index in indices:
            what = {"kind": death.kind, "cause": redact(death.cause), "traceback": redact(death.last_words)}
            archive.keep(self._archive, ticket.env, **where, index=index, **what)
        self.note(ticket, failure)
        return failure

    def _may_warn(self, env: str) -> bool:
        due = time.monotonic() - self._warned_at.get(env, -math.inf) > _WARNING_INTERVAL_S
        if due:
            self._warned_at[env] = time.monotonic()
        return due
