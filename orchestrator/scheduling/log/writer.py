"""Writes the journal and the batches, in order and off the event loop."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import anyio
from loguru import logger

from contracts.config import Config
from contracts.store import files, rewinding
from contracts.store.batches import Seal, write_position
from contracts.store.folder import RunFolder
from inflight_common.errors import CrashError, DamagedFileError, RunError
from inflight_common.runtime.waiting import Wait
from inflight_common.runtime.wakeup import Wakeup
from orchestrator.protocol.fingerprints import Rows
from orchestrator.scheduling.advantages import assign_advantages
from orchestrator.scheduling.core.lane import LaneSpec
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.log.recovery import recover
from orchestrator.scheduling.log.rows import follow_edits
from orchestrator.scheduling.log.write_ahead import Closing, Transaction, WriteAheadLog
from orchestrator.scheduling.policies import scheduling_policy
from orchestrator.scheduling.reporting.batch import batch_metrics

_REWIND_POLL_S = 0.5


@dataclass(frozen=True)
class _Rotation:
    scheduler: bytes
    waiting: set[int]


class LogWriter:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder = folder
        self._config = config
        self._journal = WriteAheadLog(folder.journal)
        # Bounded by the staleness window: no group opens beyond it until these are written and trained on.
        self._queue = deque[Transaction | _Rotation]()
        self._wakeup = Wakeup()
        self._served = 0

    def restore(
        self, lanes: Sequence[LaneSpec], rows: Mapping[str, Rows] | None = None, held_out: Collection[bytes] = ()
    ) -> Scheduler:
        """The scheduler as the run left it, with the user's edits. Finishes the writes that a crash cut short."""
        config = self._config
        with self._writing():
            stored = recover(self._folder, self._journal, self._carry_out)
            self._served = stored.counters.served if stored.counters else 0
            lanes = follow_edits(self._folder, config, stored, lanes, rows or {}, held_out)
            scheduler = Scheduler(
                scheduling_policy(config.orchestrator),
                lanes,
                seed=config.seed,
                max_steps=config.max_steps,
                stored=stored,
            )
            self._journal.rotate(scheduler.snapshot(), scheduler.held_groups())
            if scheduler.sealed_step > self._folder.origin and not scheduler.finished:
                # If the last seal ended the data, this tells the trainer that there is more.
                files.make_folder(self._folder.batches.folder(scheduler.sealed_step + 1))
        return scheduler

    async def newest_weights(self) -> int:
        """The version to serve after `restore`. Weights that were pruned or damaged come from the trainer again."""
        weights, needed = self._folder.weights, min(self._served, self._config.max_steps or self._served)
        await anyio.to_thread.run_sync(weights.newest_whole, abandon_on_cancel=True)
        trained = self._folder.trained_step()
        if weights.newest() < trained and not rewinding.is_in_use(self._folder, ("supervisor", "trainer", "rank")):
            logger.warning("only the trainer can publish step {} again, and none is running. Start `trainer`.", trained)

        def published() -> bool:
            rewinding.stop_if_rewound(self._folder)
            return weights.newest() >= needed

        what = f"the trainer to publish step {needed} again"
        wait = Wait(what, self._config.stall_timeout_s, "Is it running?", self._folder.processes.trainer_step)
        await wait.until(published)
        return weights.newest()

    def put(self, transaction: Transaction, scheduler: Scheduler) -> None:
        self._queue.append(transaction)
        if transaction.closings:
            self._queue.append(_Rotation(scheduler.snapshot(), scheduler.held_groups()))
        self._wakeup.notify()

    async def run(self) -> None:
        try:
            while True:
                with anyio.move_on_after(_REWIND_POLL_S):
                    await self._wakeup.until(lambda: self._queue)
                await anyio.to_thread.run_sync(self.flush)
        except anyio.get_cancelled_exc_class():
            self.flush()  # the groups that were scored as the run was stopped
            raise

    def flush(self) -> None:
        """Write what has been `put`. Blocking."""
        rewinding.stop_if_rewound(self._folder)
        items = [self._queue.popleft() for _ in range(len(self._queue))]
        try:
            with self._writing():
                self._write(items)
        except DamagedFileError as error:
            raise CrashError(f"{error}. Started again, the run falls back to its last whole state.") from None

    def _write(self, items: Sequence[Transaction | _Rotation]) -> None:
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
            if not batches.is_sealed(closing.step):
                self._seal(closing)
            files.clear_staging(batches.folder(closing.step))

    def _seal(self, closing: Closing) -> None:
        batches, metrics, step = self._folder.batches, self._folder.metrics, closing.step
        summaries = list(batches.summaries(step))
        if metrics.last_step("orchestrator") < step:
            metrics.append("orchestrator", step, batch_metrics(step, summaries, closing.metrics))
        write_position(batches.folder(step), closing.position)
        batches.write_seal(
            Seal(step=step, chunks=closing.chunks, groups=len(summaries), ends_epochs=closing.ends_epochs)
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"can't write to {self._folder.path}: {error.strerror}. "
                "Mend that, and the same command resumes the run."
            ) from error
