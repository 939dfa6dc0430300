"""`checkpoints/step_N/`: master weights, optimizer state, and the run's place in its data."""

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
from trainer.saving.writer import BackgroundWriter

_STATE_FILE = "trainer.json"


class _TrainerState(msgspec.Struct):
    step: int
    skipped: int
    skipped_in_a_row: int
    ends_epochs: int | None  # of its step's seal, which may be pruned
    format: int = FORMAT  # of the shards


class Checkpoints:
    def __init__(self, optimizer: Optimizer, config: Config, folder: RunFolder, writer: BackgroundWriter) -> None:
        self._optimizer, self._keep, self._writer = optimizer, config.keep, writer
        self._folder, self._world = folder, writer.world

    def restore(self) -> tuple[int, int | None]:
        """Load the newest whole one. Returns its step, 0 if there is none, and that step's `Seal.ends_epochs`."""
        steps = self._world.broadcast(files.numbered(self._folder.checkpoints))
        step = next(filter(self._is_whole, reversed(steps)), 0)
        if not step:
            return 0, None
        state = files.read_record(self._folder.checkpoint(step) / _STATE_FILE, _TrainerState, FORMAT)
        load_shards(self._optimizer.state(), self._folder.checkpoint(step), state.format, self._optimizer.frozen_towers)
        self._optimizer.skipped, self._optimizer.skipped_in_a_row = state.skipped, state.skipped_in_a_row
        self._prune()  # [keep] may have been lowered to make room
        return step, None if step == self._folder.origin else state.ends_epochs  # a fork has data of its own

    def save(self, step: int, ends_epochs: int | None) -> None:
        """In the background."""
        state = _TrainerState(step, self._optimizer.skipped, self._optimizer.skipped_in_a_row, ends_epochs)
        self._writer.start(partial(self._write, state))

    def _is_whole(self, step: int) -> bool:
        """One that is not is quarantined."""
        world, path, damage = self._world, self._folder.checkpoint(step), ""
        try:
            checksums.verify(path, world.rank, world.size)
        except DamagedFileError as error:
            damage = str(error)
        if (damage := max(world.all_gather(damage))) and world.is_main:
            quarantine(self._folder.path, [path], f"{damage}. The trainer replays the steps from an earlier state.")
        return not damage

    def _write(self, state: _TrainerState) -> None:
        path = self._folder.checkpoint(state.step)
        if self._world.broadcast(path.exists()):
            return
        with self._writer.shared_folder(path) as staged:
            save_shards(self._optimizer.state(), staged, self._world, self._writer.settle)
            if self._world.is_main:
                files.commit_record(staged / _STATE_FILE, state)
                if position := self._position(state.step):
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
        if self._world.is_main:
            for step in expired_checkpoints(self._keep, files.numbered(self._folder.checkpoints)):
                files.remove_folder(self._folder.checkpoint(step))
