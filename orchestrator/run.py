"""A training run's orchestrator: its parts, wired together."""

import anyio
from loguru import logger

from contracts.config import Config
from contracts.errors import ConfigError
from contracts.store import files
from contracts.store.folder import RunFolder
from contracts.waiting import Wait
from orchestrator.driver import Driver
from orchestrator.evaluation.schedule import EvalSchedule
from orchestrator.log.pruning import expired_weights, prune
from orchestrator.log.writer import LogWriter
from orchestrator.reporting.progress import Progress
from orchestrator.scheduling import LaneSpec, events
from orchestrator.servers.control import Control, control_client
from orchestrator.servers.fleet import Fleet
from orchestrator.servers.keeper import Keeper, watch_for_outage
from orchestrator.servers.teachers import check_teachers
from orchestrator.workers.pool import Pool


async def orchestrate(config: Config, folder: RunFolder) -> None:
    pool = Pool(
        config,
        config.orchestrator.env,
        config.orchestrator.evaluated_envs,
        key=folder.key(config),
        lineage=folder.lineage,
        logs=folder.logs,
        registry=folder.processes,
    )
    async with pool.running():
        await Run(config, folder, pool).run()


class Run:
    def __init__(self, config: Config, folder: RunFolder, pool: Pool) -> None:
        self._config = config
        self._folder = folder
        self._writer = LogWriter(folder, config)
        self._scheduler = self._writer.restore(_lanes(config, pool))
        self._fleet = Fleet(config.inference.server_urls, folder.weights.newest(), pool.set_routes)
        self._driver = Driver(config, folder.lineage, self._scheduler, pool, self._fleet, self._writer.put)
        self._progress = Progress(folder, config)
        self._evals = None
        if evaluation := config.orchestrator.eval:
            envs = {env.label: pool.loaded(env.label, True) for env in config.orchestrator.evaluated_envs}
            self._evals = EvalSchedule(evaluation, envs, folder, self._fleet, self._driver, self._last_step)

    async def run(self) -> None:
        config, fleet, driver = self._config, self._fleet, self._driver
        if fleet.published:
            logger.info("resuming after step {}", fleet.published)
        async with control_client() as client, anyio.create_task_group() as background:
            for url, server in fleet.servers.items():
                control = Control(client, url, self._folder.key(config), config.inference)
                background.start_soon(Keeper(server, control, fleet, config, self._folder).run)
            background.start_soon(watch_for_outage, fleet, config.inference)
            await check_teachers(client, config, fleet, self._folder.key(config))
            for task in (
                self._writer.run,
                driver.keep_time,
                driver.meter.watch_loop,
                self._follow_servers,
                self._prune,
            ):
                background.start_soon(task)
            async with anyio.create_task_group() as work:
                work.start_soon(self._follow_trainer)
                if self._evals:
                    work.start_soon(self._evals.run)
            background.cancel_scope.cancel()
        await self._prune_once()
        self._progress.show_summary(fleet.published)

    def _last_step(self) -> int | None:
        """None while unknown. A resume with a lower `max_steps` may leave steps sealed that are never trained."""
        ends = [self._config.max_steps, self._scheduler.sealed_step if self._scheduler.finished else None]
        known = [end for end in ends if end is not None]
        return max(min(known), self._fleet.published) if known else None

    async def _follow_servers(self) -> None:
        # Groups never open below the version that the run had reached, even if servers go back for an evaluation.
        fleet, resumed_at, told = self._fleet, self._fleet.published, -1
        self._driver.handle(events.VersionPublished(resumed_at))
        while True:
            if (served := fleet.served()) is not None and max(served, resumed_at) > told:
                if self._evals:
                    self._evals.start_if_due()  # first, so that it gets the slots first
                told = max(served, resumed_at)
                self._driver.handle(events.VersionServed(told))
            await fleet.changed.wait()

    async def _follow_trainer(self) -> None:
        folder, fleet = self._folder, self._fleet
        advice = f"Is `trainer` running? Its log is in {folder.logs}. For slower steps, raise stall_timeout_s."
        while (last := self._last_step()) is None or fleet.published < last:
            step, timeout_s = fleet.published + 1, self._config.stall_timeout_s
            collecting = Wait(f"the rollouts of step {step}", timeout_s, "For slower ones, raise stall_timeout_s.")
            await collecting.until(lambda: self._scheduler.sealed_step >= step)  # noqa: B023
            training = Wait(f"the trainer to publish step {step}", timeout_s, advice)
            await training.until(lambda: files.appeared(folder.weights.folder(step)))  # noqa: B023
            fleet.publish(step)
            self._driver.handle(events.VersionPublished(step))
            await anyio.to_thread.run_sync(self._progress.show_step, step)

    async def _prune(self) -> None:
        fleet = self._fleet
        while True:
            state = (fleet.published, fleet.needed_versions())
            await self._prune_once()
            await fleet.changed.until(lambda: (fleet.published, fleet.needed_versions()) != state)  # noqa: B023

    async def _prune_once(self) -> None:
        folder, fleet, keep = self._folder, self._fleet, self._config.keep

        def needed(version: int) -> bool:
            awaited = self._evals is not None and self._evals.needs(version)
            return awaited or version >= fleet.published or version in fleet.needed_versions()

        expired = expired_weights(folder.weights.versions(), keep, needed)
        await anyio.to_thread.run_sync(prune, folder, keep, expired)


def _lanes(config: Config, pool: Pool) -> list[LaneSpec]:
    lanes = [LaneSpec(env.label, pool.loaded(env.label, False).train_examples, env) for env in config.orchestrator.env]
    for lane in lanes:
        if not lane.examples:
            raise ConfigError(
                f'"{lane.name}" has no training examples. Give it a dataset, or list it in [[orchestrator.eval.env]].'
            )
    return lanes
