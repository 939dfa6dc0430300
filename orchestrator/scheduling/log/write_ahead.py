"""`journal/`: the write-ahead log from which the scheduler is rebuilt.

A segment is a snapshot, then a transaction for each event that changed something durable. A new segment starts after
every seal, so resuming reads one step's worth, however long the run has been. A scored group waits here
until a batch takes it; an old segment goes when none of its groups waits any more.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from contracts.records import EncodedGroup
from contracts.store import files
from contracts.store.frames import FrameReader, commit_frames, framed
from inflight_common.errors import DamagedFileError

_CACHE_BYTES = 2**25


class Chunk(msgspec.Struct):
    step: int
    index: int
    group_ids: Sequence[int]


class StepEnd(msgspec.Struct):
    step: int
    chunks: int
    ends_epochs: int | None
    metrics: dict[str, Any]
    position: bytes  # the scheduler's snapshot as the step was sealed


class Transaction(msgspec.Struct, omit_defaults=True):
    group: EncodedGroup | None = None
    entries: list[bytes] = []  # the scheduler's
    chunks: list[Chunk] = []
    closings: list[StepEnd] = []


class SegmentHead(msgspec.Struct):
    scheduler: bytes
    waiting: dict[int, tuple[int, int]]  # for each scored group in no batch yet: its segment, and the offset there


@dataclass
class Recovered:
    entries: list[bytes]  # the scheduler's snapshot, and what it recorded since
    tail: list[Transaction] = field(default_factory=list)  # without their groups
    torn_end: DamagedFileError | None = None  # what ended the reading early


class WriteAheadLog:
    """Blocking: use it from one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._segment = max(self._segments(), default=0)
        self._waiting: dict[int, tuple[int, int]] = {}
        self._cached: dict[int, EncodedGroup] = {}  # the first of those, which then need not be read again
        self._cached_bytes = 0

    @property
    def newest(self) -> Path:
        return self._file(self._segment)

    def recover(self) -> Recovered | None:
        """None if there is no log. It only reads, and nothing may be appended before the next `rotate`."""
        if not self._segment:
            return None
        with FrameReader(self.newest, appended_to=True) as reader:
            snapshot = reader.decode(SegmentHead)
            self._waiting, found = snapshot.waiting, Recovered([snapshot.scheduler])
            try:
                while not reader.ended:
                    offset = reader.offset
                    self._note(transaction := reader.decode(Transaction), offset)
                    transaction.group = None
                    found.tail.append(transaction)
                    found.entries += transaction.entries
            except DamagedFileError as error:
                found.torn_end = error
        return found

    def append(self, transactions: Sequence[Transaction]) -> None:
        offset, parts = self.newest.stat().st_size, []
        for transaction in transactions:
            self._note(transaction, offset)
            if (group := transaction.group) and self._cached_bytes + len(group.body) <= _CACHE_BYTES:
                self._cached[group.group.group_id] = group
                self._cached_bytes += len(group.body)
            frame = list(framed([msgspec.msgpack.encode(transaction)]))
            offset += sum(map(len, frame))
            parts += frame
        files.append(self.newest, parts)

    def read(self, group_id: int) -> EncodedGroup:
        if cached := self._cached.pop(group_id, None):
            self._cached_bytes -= len(cached.body)
            return cached
        if group_id in self._waiting:
            segment, offset = self._waiting[group_id]
            with FrameReader(self._file(segment), offset, appended_to=True) as reader:
                if group := reader.decode(Transaction).group:
                    return group
        raise DamagedFileError(f"{self._path} is damaged: group {group_id} is not in it")

    def rotate(self, scheduler: bytes, waiting: Iterable[int]) -> None:
        """Start a new segment. Every chunk and seal that the old one names must be on disk."""
        self._waiting = {group_id: self._waiting[group_id] for group_id in waiting}
        self._cached = {group_id: each for group_id, each in self._cached.items() if group_id in self._waiting}
        self._cached_bytes = sum(len(each.body) for each in self._cached.values())
        self._segment += 1
        commit_frames(self.newest, [msgspec.msgpack.encode(SegmentHead(scheduler, self._waiting))])
        needed = {self._segment, *(segment for segment, _ in self._waiting.values())}
        for segment in set(self._segments()) - needed:
            self._file(segment).unlink(missing_ok=True)

    def _note(self, transaction: Transaction, offset: int) -> None:
        if transaction.group:
            self._waiting[transaction.group.group.group_id] = (self._segment, offset)

    def _segments(self) -> list[int]:
        return files.numbered(self._path, "segment_", ".bin")

    def _file(self, segment: int) -> Path:
        return self._path / f"segment_{segment}.bin"
