"""Writes the supervised steps' batches, which the trainer then reads as it does any. So a replay needs no source."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec
from loguru import logger

from contracts.config import Config
from contracts.limits import MIB
from contracts.records import EncodedGroup
from contracts.store import files
from contracts.store.batches import Seal, write_position
from contracts.store.checked_json import MALFORMED
from contracts.store.folder import RunFolder
from inflight_common.errors import DamagedFileError
from inflight_common.runtime.waiting import Wait
from inflight_common.text import counted
from trainer.demonstrations.drawing import Drawing, Position
from trainer.demonstrations.sources import Rows
from trainer.demonstrations.turns import TurnEncoder
from trainer.world import World


class Demonstrations:
    """Only the first rank reads the source, and only while supervised steps are left after the `trained` one."""

    def __init__(self, config: Config, folder: RunFolder, world: World, tokenizer: Any, trained: int) -> None:
        self._config, self._folder = config, folder
        self._drawing: Drawing | None = None
        self._thread = ThreadPoolExecutor(1, "demonstrations")
        self._ahead: Future[tuple[list[EncodedGroup], Position]] | None = None
        self.held_out: list[EncodedGroup] = []
        if not config.sft or trained >= config.sft_steps:
            return
        self._size = config.sft.batch_size or config.orchestrator.batch_size
        if world.is_main:
            rows = Rows(config.sft, folder.path, int(config.limits.row_mib * MIB))
            self._drawing = drawing = Drawing(rows, TurnEncoder(tokenizer, config), config, folder.lineage)
            self.held_out = drawing.held_out
            logger.info(
                "{} has {}, of which {} are held out. An epoch takes {:.3g} steps.",
                *(rows.source, counted(len(rows), "row"), len(self.held_out), len(drawing.trained) / self._size),
            )
        self.held_out = world.broadcast(self.held_out)

    def is_evaluated(self, step: int) -> bool:
        interval = self._config.sft and self._config.sft.eval_interval
        return step == self._config.sft_steps or bool(interval and not step % interval)

    def write_batch(self, step: int) -> dict[str, Any]:
        """Unless a start before this one did. Returns the step's metrics."""
        if not (drawing := self._drawing):
            return {}
        batches = self._folder.batches
        if batches.is_sealed(step):
            position = self._position(step, drawing)
        else:
            if batches.folder(step).exists():  # a crash cut it short, and the source may have changed since
                files.remove_folder(batches.folder(step))
            ahead = self._ahead or self._thread.submit(drawing.draw, self._position(step - 1, drawing), self._size)
            if not ahead.done():
                advice = "If they can take this long to tokenise, raise stall_timeout_s."
                Wait("the next demonstrations", self._config.stall_timeout_s, advice).block_until(ahead.done, 0.001)
            groups, position = ahead.result()
            batches.write_chunk(step, 0, groups)
            write_position(batches.folder(step), msgspec.msgpack.encode(position))
            batches.write_seal(Seal(step=step, chunks=1, groups=len(groups)))
        figures = {"epoch": position.drawn / len(drawing.trained), "skipped_rows": len(drawing.skipped)}
        if step < self._config.sft_steps:
            self._ahead = self._thread.submit(drawing.draw, position, self._size)
        return figures

    def _position(self, step: int, drawing: Drawing) -> Position:
        if (stored := self._folder.position(step)) is None:
            return Position(len(drawing.rows))
        try:
            position = msgspec.msgpack.decode(stored, type=Position)
        except MALFORMED as error:
            raise DamagedFileError(f"the position stored for step {step} is damaged: {error}") from None
        if position.rows != len(drawing.rows):
            logger.warning(
                "{} has {} rows, and had {}. From here on they come in another order, and others are held out, "
                "which may have been trained on.",
                *(drawing.rows.source, len(drawing.rows), position.rows),
            )
        return position
