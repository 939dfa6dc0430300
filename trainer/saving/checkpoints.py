"""`checkpoints/step_N/`: master weights, optimizer state, and the run's place in its data."""

from collections.abc import Callable
from functools import partial

import msgspec
from loguru import logger

from contracts.config import Config
from contracts.store import checksums, files
from contracts.store.batches import POSITION, read_position, write_position
from contracts.store.folder import RunFolder
from contracts.store.quarantine import quarantine
from contracts.store.retention import expired_checkpoints
from inflight_common.errors import DamagedFileError
from trainer.optimizer import Optimizer
from trainer.saving.shards import FORMAT, load_shards, save_shards
from trainer.saving.writer import Writer

_RECORD = "trainer.json"


class _Record(msgspec.Struct):
    step: int
    skipped: int
    skipped_in_a_row: int
    ends_epochs: int | None  # of its step's seal, which may be pruned
    format: int = FORMAT  # of the shards


class Checkpoints:
    def __init__(self, optimizer: Optimizer, config: Config, folder: RunFolder, writer: Writer) -> None:
        self._optimizer, self._keep, self._writer = optimizer, config.keep, writer
        self._folder, self._world = folder, writer.world

    def restore(self) -> tuple[int, int | None]:
        """Load the newest whole one. Returns its step, 0 if there is none, and that step's `Seal.ends_epochs`."""
        steps = self._world.agree(files.numbered(self._folder.checkpoints))
        step = next(filter(self._is_whole, reversed(steps)), 0)
        if not step:
            return 0, None
        record = files.read_record(self._folder.checkpoint(step) / _RECORD, _Record, FORMAT)
        load_shards(self._optimizer.state(), self._folder.checkpoint(step), record.format)
        self._optimizer.skipped, self._optimizer.skipped_in_a_row = record.skipped, record.skipped_in_a_row
        self._prune()  # [keep] may have been lowered to make room
        return step, None if step == self._folder.origin else record.ends_epochs  # a fork has data of its own

    def prepare(self, step: int, ends_epochs: int | None) -> Callable[[], None]:
        """A job for the writer."""
        return partial(
            self._write, _Record(step, self._optimizer.skipped, self._optimizer.skipped_in_a_row, ends_epochs)
        )

    def _is_whole(self, step: int) -> bool:
        """One that is not is quarantined."""
        world, path, damage = self._world, self._folder.checkpoint(step), ""
        try:
            checksums.verify(path, world.rank, world.size)
        except DamagedFileError as error:
            damage = str(error)
        if (damage := max(world.gather(damage))) and world.leads:
            quarantine(self._folder.path, [path], f"{damage}. The trainer replays the steps from an earlier state.")
        return not damage

    def _write(self, record: _Record) -> None:
        path = self._folder.checkpoint(record.step)
        if self._world.agree(path.exists()):
            return
        with self._writer.shared_folder(path) as staged:
            save_shards(self._optimizer.state(), staged, self._world, self._writer.settle)
            if self._world.leads:
                files.commit_record(staged / _RECORD, record)
                if position := self._position(record.step):
                    write_position(staged, position)
        self._prune()

    def _position(self, step: int) -> bytes | None:
        """A copy, so that a rewind doesn't depend on the batch being kept."""
        batch = self._folder.batches.folder(step)
        try:
            return read_position(batch) if (batch / POSITION).exists() else None
        except DamagedFileError as error:
            logger.warning("{}. The run goes on, but can't be rewound to step {}.", error, step)
            return None

    def _prune(self) -> None:
        if self._world.leads:
            for step in expired_checkpoints(self._keep, files.numbered(self._folder.checkpoints)):
                files.remove_folder(self._folder.checkpoint(step))
