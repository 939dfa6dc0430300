"""Writes the journal and the batches, in order and off the event loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import anyio

from contracts.config import Config
from contracts.errors import ConfigError, RunError
from contracts.store import files
from contracts.store.batches import Seal
from contracts.store.folder import RunFolder
from orchestrator.advantages import assign_advantages
from orchestrator.log.journal import Journal, Transaction
from orchestrator.reporting.batch import batch_metrics
from orchestrator.scheduling import LaneSpec, Scheduler
from orchestrator.wakeup import Wakeup


@dataclass(frozen=True)
class _Rotation:
    scheduler: bytes
    waiting: set[int]


class LogWriter:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder = folder
        self._config = config
        self._journal = Journal(folder.journal)
        # Bounded by the staleness window: no group opens beyond it until these are written and trained on.
        self._queue: list[Transaction | _Rotation] = []
        self._wakeup = Wakeup()

    def restore(self, lanes: Sequence[LaneSpec]) -> Scheduler:
        """The scheduler as the journal left it. Finishes the writes that a crash cut short."""
        config, batches = self._config, self._folder.batches
        snapshot, tail = self._journal.recover()
        entries = [entry for transaction in tail for entry in transaction.entries]
        scheduler = Scheduler.restore(
            config.orchestrator, lanes, snapshot, entries, seed=config.seed, max_steps=config.max_steps
        )
        if (on_disk := max(batches.steps(), default=0)) > scheduler.sealed_step:
            raise ConfigError(
                f"{batches.path} goes up to step {on_disk}, but the journal only to step {scheduler.sealed_step}. "
                "Replay these batches with `trainer CONFIG` alone, or set another output_dir."
            )
        with _writing(self._folder):
            for transaction in tail:
                self._carry_out(transaction)
            self._journal.rotate(scheduler.snapshot(), scheduler.held_groups())
        return scheduler

    def put(self, transaction: Transaction, scheduler: Scheduler) -> None:
        self._queue.append(transaction)
        if transaction.closings:
            self._queue.append(_Rotation(scheduler.snapshot(), scheduler.held_groups()))
        self._wakeup.notify()

    async def run(self) -> None:
        while True:
            await self._wakeup.until(lambda: self._queue)
            items, self._queue = self._queue, []
            await anyio.to_thread.run_sync(self._write, items)

    def _write(self, items: Sequence[Transaction | _Rotation]) -> None:
        with _writing(self._folder):
            for _, alike in groupby(items, type):
                run = list(alike)
                if transactions := [item for item in run if isinstance(item, Transaction)]:
                    self._journal.append(transactions)  # one sync for them all
                for item in run:
                    if isinstance(item, Transaction):
                        self._carry_out(item)
                    else:
                        self._journal.rotate(item.scheduler, item.waiting)

    def _carry_out(self, transaction: Transaction) -> None:
        """Safe to repeat."""
        batches = self._folder.batches
        for chunk in transaction.chunks:
            if not batches.has_chunk(chunk.step, chunk.index):
                groups = [self._journal.read(group_id) for group_id in chunk.group_ids]
                assign_advantages([each.group for each in groups], self._config)
                batches.write_chunk(chunk.step, chunk.index, groups)
        for closing in transaction.closings:
            if not batches.is_sealed(step := closing.step):
                summaries = list(batches.summaries(step))
                self._folder.metrics.append("orchestrator", step, batch_metrics(step, summaries, closing.metrics))
                seal = Seal(step=step, chunks=closing.chunks, groups=len(summaries), ends_epochs=closing.ends_epochs)
                batches.write_seal(seal)
                files.clear_staging(batches.folder(step))


@contextmanager
def _writing(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"can't write to {folder.path}: {error.strerror}. Mend that, and the same command resumes the run."
        ) from None
