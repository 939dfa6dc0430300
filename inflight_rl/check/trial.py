"""Runs a few groups on the workers that training would use. Nothing is tried twice, so every failure shows."""

from dataclasses import dataclass, field
from itertools import count
from random import Random

import anyio
import msgspec

from contracts.config import Config
from contracts.config.env import EnvConfig
from contracts.records import Body, Message, Rollout
from inflight_common.runtime.wakeup import Wakeup
from orchestrator.protocol import messages
from orchestrator.scheduling.workers.handle import Death, Worker
from orchestrator.scheduling.workers.pool import WorkerPool


@dataclass(frozen=True)
class TrialGroup:
    example_id: int | str
    rollouts: list[Rollout]
    transcripts: list[list[Message]]
    answer: str | None = None  # the reference


@dataclass
class Trial:
    """What one environment did."""

    env: EnvConfig
    trained: bool  # otherwise it is only evaluated
    loaded: messages.Loaded
    groups: list[TrialGroup] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


@dataclass
class _RunningGroup:
    worker: Worker
    ended: int = 0
    outcome: messages.ScoredGroup | str | None = None


class TrialRunner:
    def __init__(self, config: Config, pool: WorkerPool) -> None:
        self._config = config
        self._pool = pool
        self._ids = count()
        self._open: dict[int, _RunningGroup] = {}
        self._wakeup = Wakeup()
        pool.report_to(self)

    async def run(self, trial: Trial, groups: int) -> None:
        """Needs no deadline of its own: every rollout and every scoring has one."""
        examples = trial.loaded.train_examples if trial.trained else trial.loaded.eval_examples
        if not examples:
            trial.failures.append("it has no examples.")
        for example in Random(self._config.seed).sample(range(examples), min(groups, examples)):
            outcome = await self._run_group(trial, example)
            if isinstance(outcome, str):
                trial.failures.append(outcome)
            else:
                body = msgspec.msgpack.decode(outcome.body, type=Body)
                transcripts = [body.messages(index) for index in range(len(outcome.rollouts))]
                trial.groups.append(TrialGroup(outcome.example_id, outcome.rollouts, transcripts, outcome.answer))

    def on_report(self, worker: Worker, report: messages.Report) -> None:
        match report:
            case messages.Ended() if group := self._open.get(report.group_id):
                group.ended += 1
            case messages.Failed() if group := self._open.get(report.group_id):
                group.outcome = group.outcome or f"{report.summary}\n{report.traceback}".rstrip()
            case messages.ScoredGroup() if group := self._open.get(report.group_id):
                group.outcome = group.outcome or report
            case messages.ServerFailed():
                self._fail(list(self._open.values()), f"the server {report.url} failed: {report.reason}")
        self._wakeup.notify()

    def on_restart(self, worker: Worker, death: Death) -> None:
        lost = [group for group in self._open.values() if group.worker is worker]
        self._fail(lost, f"its worker had to be restarted, since {death.cause}.\n{death.output}".rstrip())

    def _fail(self, groups: list[_RunningGroup], cause: str) -> None:
        for group in groups:
            group.outcome = group.outcome or cause
        self._wakeup.notify()

    async def _run_group(self, trial: Trial, example: int) -> messages.ScoredGroup | str:
        settings, env, group_id = self._config.orchestrator, trial.env, next(self._ids)
        size = settings.eval.rollouts_per_example if settings.eval and not trial.trained else settings.group_size(env)
        group = self._open[group_id] = _RunningGroup(self._pool.least_busy(env.label, not trial.trained))
        for index in range(size):
            await self._until_ended(group, index + 1 - (env.max_inflight_rollouts or settings.slots))
            if group.outcome:
                break
            group.worker.send(
                messages.RunRollout(
                    group_id=group_id,
                    group_size=size,
                    index=index,
                    example=example,
                    evaluation=not trial.trained,
                    step=self._config.sft_steps + trial.trained,
                    server=None,
                    min_version=0,
                    max_version=None,
                )
            )
            await anyio.sleep(1 / env.max_rollouts_per_s if env.max_rollouts_per_s else 0)
        await self._until_ended(group, size)
        if not group.outcome:
            group.worker.send(messages.ScoreAll(group_id))
            await self._wakeup.until(lambda: group.outcome)
        group.worker.send(messages.Drop(group_id))
        del self._open[group_id]
        assert group.outcome is not None
        return group.outcome

    async def _until_ended(self, group: _RunningGroup, rollouts: int) -> None:
        await self._wakeup.until(lambda: group.outcome or group.ended >= rollouts)
