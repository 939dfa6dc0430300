"""A training run's orchestrator: its parts, wired together."""

import gc
from typing import Self

import anyio
from loguru import logger

from contracts.config import Config
from contracts.store import files
from contracts.store.folder import RunFolder
from inflight_common.errors import RunError
from inflight_common.runtime.waiting import Wait
from orchestrator.scheduling.core import events
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.driver import Driver
from orchestrator.scheduling.evaluation.schedule import EvalSchedule
from orchestrator.scheduling.housekeeping import Housekeeping
from orchestrator.scheduling.log.writer import LogWriter
from orchestrator.scheduling.reporting.live_status import publish_live_status
from orchestrator.scheduling.reporting.progress import ProgressLog
from orchestrator.scheduling.reporting.trackers.keeper import tracking
from orchestrator.scheduling.resuming import Environments
from orchestrator.scheduling.servers.control import Control, control_client
from orchestrator.scheduling.servers.fleet import Fleet
from orchestrator.scheduling.servers.sync import ServerSync, watch_for_outage
from orchestrator.scheduling.servers.teachers import check_teachers
from orchestrator.scheduling.workers.pool import WorkerPool


async def orchestrate(config: Config, folder: RunFolder) -> None:
    pool = pool_for(config, folder)
    async with tracking(config, folder), pool.running():
        gc.freeze()  # what is loaded by now lives for good, and scanning it would stall the loop
        run = await Orchestrator.restored(config, folder, pool)
        await run.run()


def pool_for(config: Config, folder: RunFolder) -> WorkerPool:
    return WorkerPool(
        config,
        config.orchestrator.env,
        config.orchestrator.evaluated_envs,
        key=folder.key(config),
        lineage=folder.lineage,
        logs=folder.logs,
        registry=folder.processes,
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
        self._progress = ProgressLog(folder, config)

    @classmethod
    async def restored(cls, config: Config, folder: RunFolder, pool: WorkerPool) -> Self:
        writer = LogWriter(folder, config)

        def restore() -> Scheduler:  # off the loop, since an edit of millions of rows takes seconds
            loaded = Environments(config, pool)
            scheduler = writer.restore(loaded.lanes, loaded.rows, loaded.held_out)
            loaded.record(folder, scheduler.sealed_step + 1)
            return scheduler

        return cls(config, folder, pool, writer, await anyio.to_thread.run_sync(restore))

    async def run(self) -> None:
        config, fleet, driver = self._config, self._fleet, self._driver
        fleet.publish(await self._writer.newest_weights())
        if fleet.published:
            logger.info("resuming after step {}", fleet.published)
        evals = self._schedule_evaluations()
        housekeeping = Housekeeping(config, self._folder, fleet, evals)
        async with control_client() as client, anyio.create_task_group() as background:
            for url, server in fleet.servers.items():
                control = Control(client, url, self._folder.key(config), config.inference)
                background.start_soon(ServerSync(server, control, fleet, config, self._folder).run)
            background.start_soon(
                watch_for_outage, fleet, config.inference, lambda: self._folder.processes.is_mending("inference")
            )
            background.start_soon(publish_live_status, self._scheduler, fleet, driver.metrics)
            background.start_soon(self._progress.watch_health, driver.metrics)
            await check_teachers(client, config, fleet, self._folder.key(config))
            for task in (self._writer.run, driver.keep_time, driver.metrics.watch_loop, housekeeping.run):
                background.start_soon(task)
            background.start_soon(self._follow_servers, evals)
            if evals:
                background.start_soon(evals.run)
            await self._follow_trainer()
            if evals:
                await evals.finish(config.stall_timeout_s)
            background.cancel_scope.cancel()
        await housekeeping.tidy()
        self._progress.show_summary(fleet.published)

    def _schedule_evaluations(self) -> EvalSchedule | None:
        orchestrator = self._config.orchestrator
        if not orchestrator.eval:
            return None
        envs = {env.label: self._pool.loaded(env.label, True) for env in orchestrator.evaluated_envs}
        return EvalSchedule(orchestrator.eval, envs, self._folder, self._fleet, self._driver, self._last_step)

    def _last_step(self) -> int | None:
        """None while unknown. A resume with a lower `max_steps` may leave steps sealed that are never trained."""
        ends = [self._config.max_steps, self._scheduler.sealed_step if self._scheduler.finished else None]
        known = [end for end in ends if end is not None]
        return max(min(known), self._fleet.published) if known else None

    async def _follow_servers(self, evals: EvalSchedule | None) -> None:
        # Groups never open below the version that the run had reached. While servers go back for the evaluations that
        # are owed, none opens: its rollouts would wait for a server, in the slots that those evaluations need.
        fleet, told = self._fleet, self._fleet.published - 1
        self._driver.handle(events.VersionPublished(fleet.published))
        while True:
            if (served := fleet.served()) is not None and served > told:
                if evals:
                    evals.start_if_due()  # first, so that it gets the slots first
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
            await anyio.to_thread.run_sync(self._progress.show_step, step)

    async def _collect(self, step: int) -> None:
        advice = "For slower ones, raise stall_timeout_s."
        wait = Wait(f"the rollouts of step {step} from the workers", self._config.stall_timeout_s, advice)
        try:
            await wait.until(lambda: self._scheduler.sealed_step >= step)
        except RunError as error:
            owing = [
                f"{name}: {counts['rollouts_inflight']} rollouts running, {counts['groups_scoring']} groups scoring"
                for name, counts in self._scheduler.gauges().items()
                if counts["rollouts_inflight"] or counts["groups_scoring"]
            ]
            raise RunError(f"{error} ({'; '.join(owing) or 'none is running'})") from None
