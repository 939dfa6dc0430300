"""`checkpoints/step_N/`: master weights and optimizer state, in a form that any number of ranks can load."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import torch.distributed.checkpoint as dcp

from contracts.config import Config
from contracts.errors import DamagedFileError
from contracts.store import files
from contracts.store.folder import RunFolder
from trainer.optimizer import Optimizer
from trainer.saving.writer import Writer

_RECORD = "trainer.json"


class _Record(msgspec.Struct):
    step: int
    skipped: int
    skipped_in_a_row: int
    ends_epochs: int | None  # of its step's seal, which may be pruned


class Checkpoints:
    def __init__(self, optimizer: Optimizer, config: Config, folder: RunFolder, writer: Writer) -> None:
        self._optimizer, self._keep, self._writer = optimizer, config.keep.checkpoints, writer
        self._path, self._world = folder.checkpoints, writer.world

    def restore(self) -> tuple[int, int | None]:
        """Load the newest. Returns its step, 0 if there is none, and that step's `Seal.ends_epochs`."""
        step = self._world.agree(max(files.numbered(self._path), default=0))
        if not step:
            return 0, None
        path = self._path / f"step_{step}"
        try:
            record = files.read_record(path / _RECORD, _Record)
            dcp.load(self._optimizer.state(), storage_reader=dcp.FileSystemReader(path), **self._ranks())  # type: ignore[attr-defined]
        except (dcp.CheckpointException, OSError) as error:  # type: ignore[attr-defined]
            raise DamagedFileError(
                f"{path} is damaged, or another model's. Remove it to resume from the checkpoint before."
            ) from error
        self._optimizer.skipped, self._optimizer.skipped_in_a_row = record.skipped, record.skipped_in_a_row
        return step, record.ends_epochs

    def prepare(self, step: int, ends_epochs: int | None) -> Callable[[], None]:
        """A job for the writer."""
        return partial(
            self._write, _Record(step, self._optimizer.skipped, self._optimizer.skipped_in_a_row, ends_epochs)
        )

    def _write(self, record: _Record) -> None:
        with self._writer.shared_folder(self._path / f"step_{record.step}") as staged:
            dcp.save(self._optimizer.state(), storage_writer=dcp.FileSystemWriter(staged), **self._ranks())  # type: ignore[attr-defined]
            if self._world.leads:
                files.commit_record(staged / _RECORD, record)
        if self._world.leads and self._keep != "all":
            for step in files.numbered(self._path)[: -self._keep]:
                files.remove_folder(self._path / f"step_{step}")

    def _ranks(self) -> dict[str, Any]:
        return {"process_group": self._world.host_group, "no_dist": self._world.size == 1}
