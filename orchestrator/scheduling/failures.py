"""What a failure costs: who is charged with it, how it is counted and shown, and when an environment is given up."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from loguru import logger

from contracts.config import Config
from inflight_common.errors import RunError
from inflight_common.runtime import clock
from inflight_common.secrets import redact
from inflight_common.text import printable
from orchestrator.protocol import archive
from orchestrator.protocol.activity import WHOLE_GROUP
from orchestrator.protocol.messages import Failed
from orchestrator.scheduling.core.events import Ticket
from orchestrator.scheduling.outages import Outage, OutageTooLongError
from orchestrator.scheduling.reporting.step_metrics import StepMetrics
from orchestrator.scheduling.workers.handle import Death

Verdict = Literal["retry", "wait", "give_up", "set_aside"]

_COUNTED_AS = {"error": "failures", "timeout": "timeouts", "scoring_retry": "scoring_retries"}
_WARNING_INTERVAL_S = 30
_SKIPS_SHOWN = 20
_DEATHS_BY_CHANCE = 2
_FAILURES_REMEMBERED = 4096


@dataclass(slots=True)
class _Record:
    number: int  # in the order in which its environment's training groups opened, but for second tries of examples
    latest: Failed | None = None
    deaths_seen: Counter[int] = field(default_factory=Counter)  # by rollout
    timeouts: Counter[int] = field(default_factory=Counter)


class FailurePolicy:
    def __init__(self, config: Config, metrics: StepMetrics, logs: Path) -> None:
        self._config = settings = config.orchestrator
        self._metrics = metrics
        self._archive = logs / archive.FAILURES
        self._trained = {env.label: env for env in settings.env}  # but for those set aside
        self._open: dict[int, _Record] = {}
        self._opened: Counter[str] = Counter()
        remembered = _FAILURES_REMEMBERED + settings.max_failed_groups
        self._replaced: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=remembered))  # their numbers
        self._skipped: Counter[str] = Counter()
        self._warned_at: dict[str, float] = {}
        self.outages: dict[tuple[str, bool], Outage] = {}  # by environment, and whether of evaluations
        for evaluation, envs in ((False, settings.env), (True, settings.evaluated_envs)):
            for env in envs:
                timeout_s = config.inference.outage_timeout_s if env.outage_timeout_s is None else env.outage_timeout_s
                name = f"{env.label} (in evaluation)" if evaluation else env.label
                self.outages[env.label, evaluation] = Outage(name, timeout_s, settings.max_failed_groups)

    def outage(self, ticket: Ticket) -> Outage:
        return self.outages[ticket.env, ticket.evaluation is not None]

    def due_again(self) -> list[Failed]:
        """The failures that were put down to an outage, and have waited for long enough."""
        return [failure for outage in self.outages.values() for failure in outage.due(clock.now())]

    def opened(self, ticket: Ticket) -> None:
        self._opened[ticket.env] += ticket.evaluation is None and not ticket.retried
        self._open[ticket.group_id] = _Record(self._opened[ticket.env])

    def decide(self, ticket: Ticket, failure: Failed) -> Verdict:
        try:
            verdict = self.outage(ticket).classify(ticket, failure, clock.now())
        except OutageTooLongError as error:
            self._note(ticket, failure)
            if ticket.evaluation is not None:
                return "give_up"
            advice = (
                "Mend it, and run the same command again: no example is lost. Its outage_timeout_s sets how long to "
                "wait, and with 0 the examples that fail are passed over."
            )
            self._stop_or_set_aside(ticket.env, f"{error}. {advice}", failure)
            return "set_aside"
        if verdict != "wait":
            self._note(ticket, failure)
        elif ticket.evaluation is None:
            self._metrics.count(ticket.env, "outage_retries", len(failure.indices))
            self._metrics.note_failure(ticket.env, failure.summary)
        return verdict or ("give_up" if self.hangs(ticket) else "retry")

    def hangs(self, ticket: Ticket) -> bool:
        """Whether running the group's rollouts again would only cost more timeouts, or flatter an evaluation."""
        timeouts = self._open[ticket.group_id].timeouts
        if ticket.evaluation is not None:
            return bool(timeouts)
        return len(timeouts) == ticket.size and timeouts.total() > 1

    def _note(self, ticket: Ticket, failure: Failed) -> None:
        env, summary = ticket.env, printable(failure.summary)
        logger.debug("{}: {}\n{}", env, summary, printable(failure.traceback))
        if failure.kind != "scoring_retry":
            self._open[ticket.group_id].latest = failure
        if failure.kind == "timeout":
            self._open[ticket.group_id].timeouts.update(failure.indices)
        if ticket.evaluation is None and failure.kind in _COUNTED_AS:
            self._metrics.count(env, _COUNTED_AS[failure.kind], len(failure.indices))
            self._metrics.note_failure(env, failure.summary)
        if failure.kind == "too_long":
            self._skipped[env] += 1
            if self._skipped[env] <= _SKIPS_SHOWN:
                rest = f" Any more are only listed in {self._archive}." if self._skipped[env] == _SKIPS_SHOWN else ""
                logger.warning("{}: skipping {}{}", env, summary, rest)
        elif failure.kind in ("error", "timeout") and self._may_warn(env):
            logger.warning("{}: a rollout failed: {} (see {})", env, summary, self._archive)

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

    def closed(self, ticket: Ticket, scored: bool) -> Failed | None:
        """Returns the group's latest failure."""
        self.outage(ticket).closed(ticket.group_id, scored, clock.now())
        record = self._open.pop(ticket.group_id, None)
        return record.latest if record else None

    def gives_up(self, ticket: Ticket) -> bool:
        """A training group has used up its retries. Returns whether to set its environment aside.

        "In a row" is in the order of opening: failures end sooner than successes, and would otherwise bunch up.
        """
        env, record = ticket.env, self._open.get(ticket.group_id)
        if env not in self._trained or ticket.retried or record is None or (failure := record.latest) is None:
            return False
        self._replaced[env].append(record.number)
        replaced, first, last = set(self._replaced[env]), record.number, record.number
        while first - 1 in replaced:
            first -= 1
        while last + 1 in replaced:
            last += 1
        if (in_a_row := last - first + 1) < self._config.max_failed_groups:
            return False
        outage = self.outage(ticket)
        # Only deaths of its workers, which no outage excuses, let the row grow any further.
        if outage.scored and outage.timeout_s and in_a_row < 2 * self._config.max_failed_groups:
            outage.suspected = True
            return False
        what = f'"{env}" failed {in_a_row} groups in a row (orchestrator.max_failed_groups).'
        self._stop_or_set_aside(env, what, failure)
        return True

    def _stop_or_set_aside(self, env: str, what: str, failure: Failed) -> None:
        message = printable(f"{what} The last was {failure.summary}\n{failure.traceback}".rstrip())
        if self._trained.pop(env).on_failure == "stop" or not self._trained:
            raise RunError(message)
        logger.warning("{}\n{} is set aside until the run is started again: the others get its places.", message, env)
        self._metrics.note_set_aside(env)

    def _charge(self, ticket: Ticket, indices: list[int], death: Death) -> Failed:
        failure = Failed(
            group_id=ticket.group_id,
            indices=indices,
            kind="timeout" if death.kind == "blocked" else "error",
            summary=f"the example at position {ticket.example}: it stopped its worker: {death.cause}",
            traceback=death.output,
        )
        where = {"position": ticket.example, "group_id": ticket.group_id}
        for index in indices:
            what = {"kind": death.kind, "cause": redact(death.cause), "traceback": redact(death.output)}
            archive.append(self._archive, ticket.env, **where, index=index, **what)
        self._note(ticket, failure)
        return failure

    def _may_warn(self, env: str) -> bool:
        due = clock.now() - self._warned_at.get(env, -math.inf) > _WARNING_INTERVAL_S
        if due:
            self._warned_at[env] = clock.now()
        return due
