"""Runs the scheduler for real: workers' reports become its events, and its decisions become commands and writes.

Nothing here waits, so a freed slot is filled in the same turn of the loop that hears of it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio
from loguru import logger

from contracts.config import Config
from contracts.records import EncodedGroup, Group
from contracts.roles import comparable_rewards, episodes
from inflight_common.errors import ConfigError
from inflight_common.runtime import clock
from inflight_common.runtime.wakeup import Wakeup
from orchestrator.protocol import messages
from orchestrator.scheduling.advantages import teaches_despite_equal_rewards
from orchestrator.scheduling.core import events
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.evaluation.round import EvalRound
from orchestrator.scheduling.failures import FailurePolicy
from orchestrator.scheduling.log.write_ahead import Chunk, StepEnd, Transaction
from orchestrator.scheduling.reporting.step_metrics import StepMetrics
from orchestrator.scheduling.servers.fleet import Fleet, Server
from orchestrator.scheduling.workers.dispatch import Dispatcher
from orchestrator.scheduling.workers.handle import Death, Worker
from orchestrator.scheduling.workers.pool import WorkerPool
from orchestrator.scheduling.workers.remote import Vacancy

_COUNTED_AS = {"failed": "replaced", "unusable": "skipped", "constant": "filtered", "evicted": "evictions"}
_OUTAGE_POLL_S = 0.1
_CALM_POLL_S = 0.5
_WAKE_GRID_S = 0.02  # a rate limit makes up for a late start, so many can share a wake


@dataclass(slots=True)
class _Open:
    """Where an open group runs. Its state is the scheduler's."""

    ticket: events.Ticket
    worker: Worker
    usual_server: str | None = None
    running: dict[int, Server | None] = field(default_factory=dict)
    started: set[int] = field(default_factory=set)


class Driver:
    def __init__(
        self,
        config: Config,
        lineage: str,
        scheduler: Scheduler,
        pool: WorkerPool,
        fleet: Fleet,
        write: Callable[[Transaction, Scheduler], None],
    ) -> None:
        self.metrics = StepMetrics(scheduler, fleet, config.orchestrator.slots)
        self._config = config
        self._lineage = lineage
        self._scheduler = scheduler
        self._pool = pool
        self._fleet = fleet
        self._write = write
        self._dispatcher = Dispatcher(config.orchestrator.slots)
        self._spare_version: int | None = None
        self.sealed = Wakeup()
        self._open: dict[int, _Open] = {}
        self._evaluation: EvalRound | None = None
        self.failures = FailurePolicy(config, self.metrics, pool.logs)
        self._to_set_aside: list[str] = []
        self._alarm = anyio.CancelScope()
        pool.report_to(self)

    def handle(self, event: events.Event, scored: EncodedGroup | None = None) -> None:
        now_s = clock.now()
        self.metrics.advance(now_s)
        transaction = Transaction(group=scored)
        if (spare := self._fleet.spare_version()) != self._spare_version:
            self._spare_version = spare
            self._scheduler.handle(events.OlderVersionSpare(spare), now_s)
        for decision in self._scheduler.handle(event, now_s):
            self._carry_out(decision, transaction, now_s)
        if transaction.entries or transaction.chunks or transaction.closings:
            self._write(transaction, self._scheduler)
        if self._dispatcher.has_told_spare and not self._scheduler.has_spare_slots:
            self._dispatcher.want_slots()
        if self._to_set_aside:
            self.handle(events.LaneSetAside(self._to_set_aside.pop()))

    def evaluate(self, evaluation: EvalRound) -> None:
        self._evaluation = evaluation
        for env, loaded in evaluation.envs.items():
            size = evaluation.config.rollouts_per_example
            limits = next(each for each in self._config.orchestrator.evaluated_envs if each.label == env)
            self.handle(events.EvalRequested(evaluation.version, env, loaded.eval_examples, size, limits))

    async def run_timers(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._wake_scheduler)
            while True:
                waits = any(outage.is_waited_for for outage in self.failures.outages.values())
                await anyio.sleep(_OUTAGE_POLL_S if waits else _CALM_POLL_S)
                for failure in self.failures.due_again():
                    if group := self._open.get(failure.group_id):
                        self._try_again(group, failure)

    async def _wake_scheduler(self) -> None:
        while True:
            with self._alarm:
                await anyio.sleep(math.inf)
            self._alarm = anyio.CancelScope()
            self.handle(events.Tick())

    def on_report(self, worker: Worker, report: messages.Report) -> None:
        match report:
            case messages.Ended() if group := self._open.get(report.group_id):
                self._leave_server(group, report.index)
                self.handle(events.RolloutEnded(report.group_id, report.index))
            case messages.Failed() if group := self._open.get(report.group_id):
                self._on_failure(group, report)
            case messages.ScoredGroup() if group := self._open.get(report.group_id):
                self._on_scored(group, report)
            case messages.SlotsReport():
                self.metrics.note_idle(report.idle_s)
                self._dispatcher.hear(worker, report, self._scheduler.has_spare_slots)
            case messages.ServerFailed():
                self._fleet.complain(report)

    def on_restart(self, worker: Worker, death: Death) -> None:
        self.metrics.count(worker.label, "worker_restarts", death.counts)
        self._dispatcher.forget(worker)
        groups = [group for group in self._open.values() if group.worker is worker]
        lost = {group.ticket: group.started for group in groups}
        charged = self.failures.blame(death, lost)
        for group in groups:
            group.started = set()  # before any event, since each may start rollouts in any of these groups
            self.failures.outage(group.ticket).release(group.ticket.group_id)
            worker.open_groups -= 1
            self._assign(group)
        for group in groups:
            guilty = charged[group.ticket].indices if group.ticket in charged else []
            hangs = group.ticket.group_id in self._open and self.failures.hangs(group.ticket)
            self._fail(group, guilty, charged=True, final=hangs)
            self._fail(group, sorted(lost[group.ticket].difference(guilty)), charged=False)

    def _carry_out(self, decision: events.Decision, transaction: Transaction, now_s: float) -> None:
        match decision:
            case events.StartRollout(ticket, index):
                self._start(ticket, index)
            case events.ScoreGroup(ticket) if not self.failures.outage(ticket).holds(ticket.group_id):
                self._open[ticket.group_id].worker.send(messages.ScoreAll(ticket.group_id))
            case events.DiscardGroup(ticket, reason):
                if transaction.group and transaction.group.group.group_id == ticket.group_id:
                    transaction.group = None
                self._discard(ticket, reason)
            case events.Record(entry):
                transaction.entries.append(entry)
            case events.WriteChunk(step, index, group_ids):
                transaction.chunks.append(Chunk(step, index, group_ids))
            case events.SealStep(step, chunks, ends_data, position):
                ends_epochs = self._config.orchestrator.max_epochs if ends_data else None
                transaction.closings.append(StepEnd(step, chunks, ends_epochs, self.metrics.close_step(), position))
                self.sealed.notify()
            case events.WakeAt(time_s):
                due_s = math.ceil(time_s / _WAKE_GRID_S) * _WAKE_GRID_S if time_s > now_s else now_s
                self._alarm.deadline = anyio.current_time() + due_s - now_s
            case events.Warn(message):
                logger.warning("{}", message)

    def _start(self, ticket: events.Ticket, index: int) -> None:
        evaluating = ticket.evaluation is not None
        if (group := self._open.get(ticket.group_id)) is None:
            group = self._open[ticket.group_id] = _Open(ticket, self._pool.least_busy(ticket.env, evaluating))
            group.worker.open_groups += 1
            self.failures.opened(ticket)
        least = ticket.version if ticket.evaluation is None else ticket.evaluation
        most = ticket.evaluation if self._evaluation and self._evaluation.config.hold_version else None
        server = group.running[index] = self._fleet.choose(group.usual_server, ticket.size, least, most)
        if server:
            server.rollouts += 1
            group.usual_server = server.url
        group.started.add(index)
        self._dispatcher.start(
            group.worker,
            messages.RunRollout(
                group_id=ticket.group_id,
                group_size=ticket.size,
                index=index,
                example=ticket.example,
                evaluation=evaluating,
                step=ticket.step,
                server=server.url if server else None,
                min_version=least,
                max_version=most,
            ),
        )

    def _assign(self, group: _Open) -> None:
        group.worker = self._pool.least_busy(group.ticket.env, group.ticket.evaluation is not None)
        group.worker.open_groups += 1

    def _on_scored(self, group: _Open, report: messages.ScoredGroup) -> None:
        ticket = group.ticket
        self._close(group)
        self._pool.scored[ticket.env] += 1
        self.failures.closed(ticket, scored=True)
        summary = Group(
            group_id=ticket.group_id,
            env=ticket.env,
            example_id=report.example_id,
            lineage=self._lineage,
            version=ticket.version,
            rollouts=report.rollouts,
            reward_weights=report.reward_weights,
            distill_weight=report.distill_weight,
            tokens=report.tokens,
            answer=report.answer,
            level=ticket.level,
        )
        encoded = EncodedGroup(summary, report.body)
        teaches = ticket.evaluation is None and teaches_despite_equal_rewards(summary, self._config)
        rewards, whole = comparable_rewards(report.rollouts), episodes(report.rollouts)
        event = events.GroupScored(ticket.group_id, rewards, report.tokens, teaches=teaches)
        if ticket.evaluation is None:
            for counter in ("timeouts", "timeout_penalties"):
                self.metrics.count(ticket.env, counter, sum(each.timed_out for each in whole))
            self.metrics.note_scored(ticket.env, whole)
            self.handle(event, encoded)
        else:
            self._evaluating.note_scored(ticket.env, ticket.example, encoded, report.left_out)
            self.handle(event)

    def _on_failure(self, group: _Open, failure: messages.Failed) -> None:
        ticket = group.ticket
        if failure.kind == "config":
            raise ConfigError(f"environment {ticket.env}: {failure.summary}")
        verdict = self.failures.decide(ticket, failure)
        if failure.kind == "too_long":
            least = min((server.max_model_len or math.inf for server in self._fleet.servers.values()), default=0)
            self.handle(events.ExampleUnusable(failure.group_id, lasting=least >= self._config.model.max_seq_len))
        elif verdict == "set_aside":
            self.handle(events.LaneSetAside(ticket.env))
        elif verdict == "wait":
            # To the scheduler they have ended, so that their slots go to others while they wait.
            for index in group.running.keys() & failure.indices:
                self._leave_server(group, index)
                self.handle(events.RolloutEnded(failure.group_id, index))
        elif failure.kind != "scoring_retry":
            group.started.difference_update(failure.indices)
            free = failure.kind == "no_server" or failure.replies_cached
            self._fail(group, failure.indices, charged=not free, final=verdict == "give_up")

    def _try_again(self, group: _Open, failure: messages.Failed) -> None:
        if failure.kept:
            group.worker.send(messages.ScoreAll(failure.group_id))
        else:
            group.started.difference_update(failure.indices)
            self._fail(group, failure.indices, charged=False)

    def _fail(self, group: _Open, indices: list[int], charged: bool, final: bool = False) -> None:
        for index in indices:
            self._leave_server(group, index)
        if indices:
            self.handle(events.RolloutsFailed(group.ticket.group_id, tuple(indices), charged, final=final))
        if charged and group.ticket.evaluation is not None and group.ticket.group_id in self._open:
            self._evaluating.note_reruns(group.ticket.env, len(indices))

    def _discard(self, ticket: events.Ticket, reason: str) -> None:
        if group := self._open.get(ticket.group_id):
            self._close(group)
            self._dispatcher.drop(ticket.group_id)
            group.worker.send(messages.Drop(ticket.group_id))
            if isinstance(group.worker, Vacancy) and not group.worker.open_groups:  # it gives no slot back
                self._dispatcher.forget(group.worker)
        if reason == "failed" and ticket.evaluation is None and self.failures.gives_up(ticket):
            self._to_set_aside.append(ticket.env)  # once the scheduler's present decisions are carried out
        failure = self.failures.closed(ticket, scored=False)
        if ticket.evaluation is not None:
            timeouts = len(failure.indices) if failure and failure.kind == "timeout" else 0
            self._evaluating.note_failed(ticket.env, ticket.example, failure.summary if failure else reason, timeouts)
        else:
            self.metrics.count(ticket.env, _COUNTED_AS[reason])

    @property
    def _evaluating(self) -> EvalRound:
        assert self._evaluation is not None
        return self._evaluation

    def _close(self, group: _Open) -> None:
        del self._open[group.ticket.group_id]
        group.worker.open_groups -= 1
        for index in list(group.running):
            self._leave_server(group, index)

    def _leave_server(self, group: _Open, index: int) -> None:
        if server := group.running.pop(index, None):
            server.rollouts -= 1
