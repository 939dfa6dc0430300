"""Appends transactions to the write-ahead log and then applies them, in order and off the event loop."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import anyio

from contracts.records import EncodedGroup
from contracts.store import files, rewinding
from contracts.store.folder import RunFolder
from inflight_common.errors import CrashError, DamagedFileError, RunError
from inflight_common.runtime.wakeup import Wakeup
from orchestrator.scheduling.core.journal import Entry
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.log.recovery import recover
from orchestrator.scheduling.log.write_ahead import Transaction, WriteAheadLog

_INTERVAL_S = 0.5


@dataclass(frozen=True)
class _Rotation:
    scheduler: bytes
    waiting: set[int]


class LogWriter:
    def __init__(self, folder: RunFolder, apply: Callable[[Transaction, Callable[[int], EncodedGroup]], None]) -> None:
        """`apply` gets each transaction once it is durable, and a reader of groups. After a crash it gets it again."""
        self._folder = folder
        self._wal = wal = WriteAheadLog(folder.journal)
        self._apply: Callable[[Transaction], None] = lambda transaction: apply(transaction, wal.read)
        # Bounded by the staleness window: no group opens beyond it until these are written and trained on.
        self._queue = deque[Transaction | _Rotation]()
        self._wakeup, self._is_urgent = Wakeup(), False

    def restore(self, build: Callable[[Entry], Scheduler]) -> Scheduler:
        """Finishes the writes that a crash cut short, and goes on with the scheduler that `build` makes of the log."""
        with self._writing():
            scheduler = build(recover(self._folder, self._wal, self._apply))
            self._wal.rotate(scheduler.snapshot(), scheduler.held_groups())
            if scheduler.sealed_step > self._folder.rl_origin() and not scheduler.finished:
                # If the last seal ended the data, this tells the trainer that there is more.
                files.make_folder(self._folder.batches.folder(scheduler.sealed_step + 1))
        return scheduler

    def put(self, transaction: Transaction, scheduler: Scheduler) -> None:
        self._queue.append(transaction)
        if transaction.closings:
            self._queue.append(_Rotation(scheduler.snapshot(), scheduler.held_groups()))
        if transaction.chunks or transaction.closings:  # the trainer waits for these. The rest share a later sync.
            self._is_urgent = True
            self._wakeup.notify()

    async def run(self) -> None:
        try:
            while True:
                with anyio.move_on_after(_INTERVAL_S):
                    await self._wakeup.until(lambda: self._is_urgent)
                self._is_urgent = False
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
                self._wal.append(transactions)  # one sync for them all
            for item in run:
                if isinstance(item, Transaction):
                    self._apply(item)
                else:
                    self._wal.rotate(item.scheduler, item.waiting)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"can't write to {self._folder.path}: {error.strerror}. "
                "Mend that, and the same command resumes the run."
            ) from error
