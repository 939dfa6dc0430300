"""A training run's orchestrator: its parts, wired together."""

import gc
from contextlib import nullcontext
from functools import partial
from typing import Self

import anyio
from anyio.abc import TaskGroup
from loguru import logger

from contracts.config import Config
from contracts.store import files
from contracts.store.folder import RunFolder
from inflight_common.errors import RunError
from inflight_common.http import Connections
from inflight_common.runtime.process import supervision
from inflight_common.runtime.waiting import Wait
from orchestrator.scheduling.batching import write_batches
from orchestrator.scheduling.core import events
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.driver import Driver
from orchestrator.scheduling.evaluation.schedule import EvalSchedule
from orchestrator.scheduling.joining.port import Attendants, Port
from orchestrator.scheduling.joining.servers import JoinedServer
from orchestrator.scheduling.joining.workers import JoinedWorkers
from orchestrator.scheduling.log.writer import LogWriter
from orchestrator.scheduling.pruning import Pruner
from orchestrator.scheduling.reporting.live_status import publish_live_status
from orchestrator.scheduling.reporting.progress import ProgressPrinter
from orchestrator.scheduling.reporting.trackers.running import tracking
from orchestrator.scheduling.resuming import LoadedEnvs, newest_weights
from orchestrator.scheduling.servers.fleet import Fleet
from orchestrator.scheduling.servers.sync import ServerSync, watch_for_outage
from orchestrator.scheduling.servers.teachers import check_teachers
from orchestrator.scheduling.servers.transfer import SharedFolder
from orchestrator.scheduling.servers.vllm import VllmClient
from orchestrator.scheduling.supervised import follow_supervised_steps
from orchestrator.scheduling.workers.pool import WorkerPool


async def orchestrate(config: Config, folder: RunFolder) -> None:
    pool = pool_for(config, folder)
    opening = Port(config, folder).open() if config.orchestrator.listen and config.orchestrator.env else nullcontext()
    async with tracking(config, folder), opening as port, pool.running():
        gc.freeze()  # what is loaded by now lives for good, and scanning it would stall the loop
        if config.sft:
            await follow_supervised_steps(config, folder)
        if config.orchestrator.env:
            run = await Orchestrator.restored(config, folder, pool)
            await run.run(port)


def pool_for(config: Config, folder: RunFolder) -> WorkerPool:
    return WorkerPool(
        config,
        config.orchestrator.env,
        config.orchestrator.evaluated_envs,
        key=folder.key(config),
        lineage=folder.lineage,
        logs=folder.logs,
        registry=folder.processes,
        takes_joiners=True,
    )


class Orchestrator:
    def __init__(
        self, config: Config, folder: RunFolder, pool: WorkerPool, writer: LogWriter, scheduler: Scheduler
    ) -> None:
        self._config = config
        self._folder = folder
        self._pool = pool
        self._writer = writer
        self._scheduler = scheduler
        self._fleet = Fleet(config.inference.server_urls, 0, pool.set_routes)
        self._driver = Driver(config, folder.lineage, self._scheduler, pool, self._fleet, self._writer.put)
        self._printer = ProgressPrinter(folder, config)

    @classmethod
    async def restored(cls, config: Config, folder: RunFolder, pool: WorkerPool) -> Self:
        writer = LogWriter(folder, partial(write_batches, folder, config))

        def restore() -> Scheduler:  # off the loop, since an edit of millions of rows takes seconds
            loaded = LoadedEnvs(config, folder, pool)
            scheduler = writer.restore(loaded.scheduler)
            loaded.record(scheduler.sealed_step + 1)
            return scheduler

        return cls(config, folder, pool, writer, await anyio.to_thread.run_sync(restore))

    async def run(self, port: Port | None = None) -> None:
        config, folder, fleet, driver = self._config, self._folder, self._fleet, self._driver
        fleet.publish(await newest_weights(config, folder, self._scheduler.served_version))
        if fleet.published > config.sft_steps:
            logger.info("resuming after step {}", fleet.published)
        evals, key = self._schedule_evaluations(), folder.key(config)
        pruner = Pruner(config, folder, fleet, evals)
        outages = driver.failures.outages.values()
        async with Connections() as client, anyio.create_task_group() as background:
            start = background.start_soon
            for url, server in fleet.servers.items():
                backend = VllmClient(client, url, key, config.inference)
                transfer = SharedFolder(folder.weights, config.model.name, backend.rebuild)
                start(ServerSync(server, backend, transfer, fleet, config, folder.lineage).run)
            if port:
                port.admit(self._attendants())
            start(watch_for_outage, fleet, config.inference, lambda: folder.processes.is_restarting("inference"))
            start(publish_live_status, self._scheduler, fleet, driver.metrics, outages, lambda: evals and evals.running)
            start(self._printer.monitor.watch, driver.metrics.collecting)
            await check_teachers(client, config, fleet, key)
            for task in (self._writer.run, driver.run_timers, driver.metrics.watch_loop, pruner.run):
                start(task)
            start(self._follow_servers, evals, background)
            await self._follow_trainer()
            if evals:
                await evals.finish(config.stall_timeout_s)
            background.cancel_scope.cancel()
        await pruner.prune_all()
        if not supervision()[0]:  # a supervisor shows it, once every part has ended
            self._printer.show_summary(fleet.published)

    def _attendants(self) -> Attendants:
        return {
            "server": lambda visit: JoinedServer(self._config, self._folder, self._fleet, visit).attend(),
            "worker": lambda visit: JoinedWorkers(self._pool, visit).attend(),
        }

    def _schedule_evaluations(self) -> EvalSchedule | None:
        orchestrator = self._config.orchestrator
        if not orchestrator.eval:
            return None
        envs = {env.label: self._pool.loaded(env.label, True) for env in orchestrator.evaluated_envs}
        return EvalSchedule(orchestrator.eval, envs, self._folder, self._fleet, self._last_step)

    def _last_step(self) -> int | None:
        """None while unknown. A resume with a lower `max_steps` may leave steps sealed that are never trained."""
        ends = [self._config.max_steps, self._scheduler.sealed_step if self._scheduler.finished else None]
        known = [end for end in ends if end is not None]
        return max(min(known), self._fleet.published) if known else None

    async def _follow_servers(self, evals: EvalSchedule | None, tasks: TaskGroup) -> None:
        # Groups never open below the version that the run had reached. While servers go back for the evaluations that
        # are owed, none opens: its rollouts would wait for a server, in the slots that those evaluations need.
        fleet, told = self._fleet, self._fleet.published - 1
        self._driver.handle(events.VersionPublished(fleet.published))
        while True:
            if evals and (evaluation := evals.take_due()):  # first, so that it gets the slots first
                self._driver.evaluate(evaluation)
                tasks.start_soon(evals.record, evaluation)
            if (served := fleet.served()) is not None and served > told:
                told = served
                self._driver.handle(events.VersionServed(told))
            await fleet.changed.wait()

    async def _follow_trainer(self) -> None:
        folder, fleet = self._folder, self._fleet
        advice = f"Is `trainer` running? Its log is in {folder.logs}. For slower steps, raise stall_timeout_s."
        while (last := self._last_step()) is None or fleet.published < last:
            step = fleet.published + 1
            await self._collect(step)
            what = f"the trainer to publish step {step}"
            training = Wait(what, self._config.stall_timeout_s, advice, folder.processes.trainer_step)
            await training.until(lambda: files.appeared(folder.weights.folder(step)))  # noqa: B023
            fleet.publish(step)
            self._driver.handle(events.VersionPublished(step))
            await anyio.to_thread.run_sync(self._printer.show_step, step)

    async def _collect(self, step: int) -> None:
        advice = "For slower ones, raise stall_timeout_s."
        wait = Wait(f"the rollouts of step {step} from the workers", self._config.stall_timeout_s, advice)
        try:
            await wait.until(lambda: self._scheduler.sealed_step >= step, poll_s=1, woken_by=self._driver.sealed)
        except RunError as error:
            owing = [
                f"{name}: {counts['rollouts_inflight']} rollouts running, {counts['groups_scoring']} groups scoring"
                for name, counts in self._scheduler.gauges().items()
                if counts["rollouts_inflight"] or counts["groups_scoring"]
            ]
            raise RunError(f"{error} ({'; '.join(owing) or 'none is running'})") from None
