"""`journal/`: the write-ahead log from which the scheduler is rebuilt.

A segment is a snapshot, then a transaction for each event that changed something durable. A new segment starts after
every seal, so resuming reads one step's worth, however long the run has been. A scored group waits here, not in
memory, until a batch takes it; an old segment goes when none of its groups waits any more.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from loguru import logger

from contracts.errors import DamagedFileError
from contracts.records import EncodedGroup
from contracts.store import files
from contracts.store.frames import FrameReader, commit_frames, framed


class Chunk(msgspec.Struct):
    step: int
    index: int
    group_ids: Sequence[int]


class Closing(msgspec.Struct):
    step: int
    chunks: int
    ends_epochs: int | None
    metrics: dict[str, Any]


class Transaction(msgspec.Struct, omit_defaults=True):
    group: EncodedGroup | None = None
    entries: list[bytes] = []  # the scheduler's
    chunks: list[Chunk] = []
    closings: list[Closing] = []


class Snapshot(msgspec.Struct):
    scheduler: bytes | None
    waiting: dict[int, tuple[int, int]]  # for each scored group in no batch yet: its segment, and the offset there


class Journal:
    """Blocking: use it from one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._segment = max(self._segments(), default=0)
        self._waiting: dict[int, tuple[int, int]] = {}

    def recover(self) -> tuple[bytes | None, list[Transaction]]:
        """The scheduler's last snapshot and what followed it. Nothing may be appended before the next `rotate`."""
        if not self._segment:
            return None, []
        files.clear_staging(self._path)
        tail: list[Transaction] = []
        with FrameReader(self._file(self._segment), appended_to=True) as reader:
            snapshot = reader.decode(Snapshot)
            self._waiting = snapshot.waiting
            try:
                while not reader.ended:
                    offset = reader.offset
                    tail.append(reader.decode(Transaction))
                    self._note(tail[-1], offset)
                    tail[-1].group = None
            except DamagedFileError as error:
                logger.warning("{}. Resuming from the last whole state before it.", error)
        return snapshot.scheduler, tail

    def append(self, transactions: Sequence[Transaction]) -> None:
        with self._file(self._segment).open("ab") as file:
            for transaction in transactions:
                self._note(transaction, file.tell())
                file.writelines(framed([msgspec.msgpack.encode(transaction)]))
            file.flush()
            os.fsync(file.fileno())

    def read(self, group_id: int) -> EncodedGroup:
        segment, offset = self._waiting[group_id]
        with FrameReader(self._file(segment), offset, appended_to=True) as reader:
            group = reader.decode(Transaction).group
        assert group is not None
        return group

    def rotate(self, scheduler: bytes, waiting: Iterable[int]) -> None:
        """Start a new segment. Every chunk and seal that the old one names must be on disk."""
        self._waiting = {group_id: self._waiting[group_id] for group_id in waiting}
        self._segment += 1
        commit_frames(self._file(self._segment), [msgspec.msgpack.encode(Snapshot(scheduler, self._waiting))])
        needed = {self._segment, *(segment for segment, _ in self._waiting.values())}
        for segment in set(self._segments()) - needed:
            self._file(segment).unlink()

    def _note(self, transaction: Transaction, offset: int) -> None:
        if transaction.group:
            self._waiting[transaction.group.group.group_id] = (self._segment, offset)

    def _segments(self) -> list[int]:
        return files.numbered(self._path, "segment_", ".bin")

    def _file(self, segment: int) -> Path:
        return self._path / f"segment_{segment}.bin"
