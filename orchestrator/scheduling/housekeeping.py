"""Keeps a running run's folder within `[keep]`."""

import anyio

from contracts.config import Config
from contracts.store import files
from contracts.store.folder import RunFolder
from orchestrator.scheduling.disk_space import check_disk_space
from orchestrator.scheduling.evaluation.schedule import EvalSchedule
from orchestrator.scheduling.log.pruning import expired_weights, prune, trim_logs
from orchestrator.scheduling.servers.fleet import Fleet

_TRIM_INTERVAL_S = 2.0


class Housekeeping:
    def __init__(self, config: Config, folder: RunFolder, fleet: Fleet, evals: EvalSchedule | None) -> None:
        self._config = config
        self._folder = folder
        self._fleet = fleet
        self._evals = evals

    async def run(self) -> None:
        for path in (self._folder.batches.path, self._folder.quarantine):
            await anyio.to_thread.run_sync(files.clear_staging, path)  # removals that a crash cut short
        await self.tidy()  # first, since [keep] may have been lowered to make room
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._trim_logs)
            tasks.start_soon(self._check_disk_space)
            while True:
                pruned_for = self._needs()
                await self._prune()
                await self._fleet.changed.until(lambda: self._needs() != pruned_for)  # noqa: B023

    async def tidy(self) -> None:
        """One whole pass, for the start and the end of a run."""
        await self._prune()
        await anyio.to_thread.run_sync(trim_logs, self._folder.logs, self._config.keep)

    def _needs(self) -> object:
        return self._fleet.published, self._fleet.needed_versions(), self._evals and self._evals.done

    async def _prune(self) -> None:
        """What may go is decided on the loop. Nothing that it lets go is ever asked for again, so the rest can wait."""
        folder, fleet, evals, keep = self._folder, self._fleet, self._evals, self._config.keep
        best = evals.best(keep.best_weights) if evals else []
        held = {*best, *fleet.needed_versions()}

        def needed(version: int) -> bool:
            return version >= fleet.published or version in held or bool(evals and evals.needs(version))

        await anyio.to_thread.run_sync(prune, folder, keep, expired_weights(folder, keep, needed), best)

    async def _check_disk_space(self) -> None:
        await anyio.to_thread.run_sync(check_disk_space, self._config, self._folder, abandon_on_cancel=True)

    async def _trim_logs(self) -> None:
        while True:
            await anyio.sleep(_TRIM_INTERVAL_S)
            await anyio.to_thread.run_sync(trim_logs, self._folder.logs, self._config.keep)
