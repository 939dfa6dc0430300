"""Keeps a run's folder within `[keep]`: deletes what that lets go and nothing needs any more."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import anyio

from contracts.config import Config
from contracts.config.keep import KeepConfig
from contracts.limits import MIB
from contracts.store import files
from contracts.store.folder import RunFolder
from contracts.store.retention import beyond, first_replayed
from contracts.store.weights import Weights
from inflight_common.errors import DamagedFileError
from orchestrator.scheduling.disk_space import check_disk_space
from orchestrator.scheduling.evaluation.schedule import EvalSchedule
from orchestrator.scheduling.servers.fleet import Fleet

_OLDER = ".1"
_TRIM_INTERVAL_S = 2.0


class Pruner:
    def __init__(self, config: Config, folder: RunFolder, fleet: Fleet, evals: EvalSchedule | None) -> None:
        self._config, self._folder, self._fleet, self._evals = config, folder, fleet, evals

    async def run(self) -> None:
        for path in (self._folder.batches.path, self._folder.quarantine):
            await anyio.to_thread.run_sync(files.clear_staging, path)  # removals that a crash cut short
        await self.prune_all()  # before the disk is checked, since [keep] may have been lowered to free space
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_trimming)
            if not self._config.sft or self._fleet.published > self._config.sft_steps:  # or the warm-up just did
                tasks.start_soon(self._check_disk_space)
            while True:
                pruned_for = self._needs()
                await self._prune()
                await self._fleet.changed.until(lambda: self._needs() != pruned_for)  # noqa: B023

    async def prune_all(self) -> None:
        await self._prune()
        await anyio.to_thread.run_sync(trim_logs, self._folder.logs, self._config.keep)

    def _needs(self) -> object:
        return self._fleet.published, self._fleet.needed_versions(), self._evals and self._evals.done

    async def _prune(self) -> None:
        """What may go is decided on the loop. Nothing that it lets go is ever asked for again, so the rest can wait."""
        folder, fleet, evals, keep = self._folder, self._fleet, self._evals, self._config.keep
        best = evals.best(keep.best_weights) if evals else []
        held = {*best, *fleet.needed_versions(), self._config.sft_steps}  # the last is the KL penalty's reference
        followed = min((s.version for s in fleet.servers.values() if s.joined and s.version), default=None)

        def needed(version: int) -> bool:
            return version >= fleet.published or version in held or bool(evals and evals.needs(version))

        await anyio.to_thread.run_sync(prune, folder, keep, expired_weights(folder, keep, needed), best, followed)

    async def _check_disk_space(self) -> None:
        await anyio.to_thread.run_sync(check_disk_space, self._config, self._folder, abandon_on_cancel=True)

    async def _keep_trimming(self) -> None:
        while True:
            await anyio.sleep(_TRIM_INTERVAL_S)
            await anyio.to_thread.run_sync(trim_logs, self._folder.logs, self._config.keep)


def expired_weights(folder: RunFolder, keep: KeepConfig, needed: Callable[[int], bool]) -> list[int]:
    if keep.weights == "all":  # not even listed: there would be more at every step
        return []
    return [version for version in beyond(keep.weights, folder.weights.versions()) if not needed(version)]


def prune(
    folder: RunFolder, keep: KeepConfig, weights: Sequence[int], best: Collection[int], followed: int | None = None
) -> None:
    """`weights` are the versions that may go, and `best` those whose evaluation must stay. `followed` is the oldest
    that a joined server has."""
    expired = set(weights).difference(_patches_after(followed, folder.weights) if weights and followed else ())
    for version in reversed(folder.weights.versions()) if expired else ():  # so no crash leaves a patch with no parent
        if version in expired:
            files.remove_folder(folder.weights.folder(version))
        else:
            expired.discard(folder.weights.parent(version))
    prune_batches(folder, keep)
    if keep.evals != "all":
        for version in beyond(keep.evals, files.numbered(folder.evals, "step_", ".jsonl")):
            if version not in best:
                (folder.evals / f"step_{version}.jsonl").unlink(missing_ok=True)
    occasions = {
        int(path.name.partition("-")[0]): path for path in folder.quarantine.glob("[0-9]*-*") if _is_ours(path)
    }
    for number in beyond(keep.set_aside, sorted(occasions)):
        files.remove_folder(occasions[number])


def _patches_after(followed: int, weights: Weights) -> Iterator[int]:
    """They spare a server that is behind a whole copy."""
    version, whole_copies = weights.newest(), 0
    with suppress(DamagedFileError):
        while version > followed and whole_copies < 2 and (patch := (manifest := weights.manifest(version)).patch):
            yield version
            version, whole_copies = patch.parent, whole_copies + manifest.whole


def _is_ours(path: Path) -> bool:
    return path.name.partition("-")[0].isdecimal() and path.is_dir()


def prune_batches(folder: RunFolder, keep: KeepConfig) -> None:
    if keep.batches == "all":
        return
    steps = files.numbered(folder.batches.path)
    if steps and not folder.batches.is_sealed(steps[-1]):
        steps.pop()
    needed_from = first_replayed(keep, files.numbered(folder.checkpoints))
    for step in beyond(keep.batches, steps):
        if step < needed_from:
            files.remove_folder(folder.batches.folder(step))


def trim_logs(logs: Path, keep: KeepConfig) -> None:
    """Empties files in place: their writers are other processes, vLLM and Slurm among them, which only ever append."""
    most = int(keep.log_mib * MIB)
    for path in logs.glob("*"):  # a user may have deleted the folder, to make room
        # A log is worth no failure. A disk that is full will be reported by a write that matters.
        with suppress(OSError):
            if path.suffix != _OLDER and path.is_file() and (size := path.stat().st_size) > most:
                _move_end(path, size - most)


def _move_end(path: Path, offset: int) -> None:
    try:
        with path.open("rb") as log, Path(f"{path}{_OLDER}").open("wb") as older:
            log.seek(offset)
            log.readline(MIB)  # whole lines only
            shutil.copyfileobj(log, older)
    finally:
        os.truncate(path, 0)
