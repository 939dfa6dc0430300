"""`batches/step_N/`: numbered chunks of groups, then a seal. The orchestrator writes them; the trainer reads."""

from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from contracts.records import EncodedGroup, Group
from contracts.store import files
from contracts.store.frames import FrameReader, commit_frames
from contracts.store.validation import find_defect
from inflight_common.errors import DamagedFileError, RunError

POSITION = "position.bin"  # the scheduler's state as a step was sealed: beside the seal, and in the step's checkpoint

_Count = Annotated[int, msgspec.Meta(ge=0)]


class Seal(msgspec.Struct, kw_only=True):
    step: int
    chunks: _Count  # numbered from 0; none, if the data ended with the step before
    groups: _Count
    ends_epochs: int | None = None  # on the last step of the data: the `max_epochs` that ran out


def write_position(folder: Path, position: bytes) -> None:
    commit_frames(folder / POSITION, [position])


def read_position(folder: Path) -> bytes:
    with FrameReader(folder / POSITION) as reader:
        return reader.read()


class Batches:
    def __init__(self, path: Path) -> None:
        self.path = path

    def folder(self, step: int) -> Path:
        return self.path / f"step_{step}"

    def steps(self) -> list[int]:
        """The sealed steps."""
        return [step for step in files.numbered(self.path) if self.is_sealed(step)]

    def newest(self) -> int:
        """The last sealed step, or 0."""
        return next(filter(self.is_sealed, reversed(files.numbered(self.path))), 0)

    def is_sealed(self, step: int) -> bool:
        return files.appeared(self._seal(step))

    def has_chunk(self, step: int, index: int) -> bool:
        return files.appeared(self._chunk(step, index))

    def chunks(self, step: int) -> list[int]:
        """Those written so far."""
        return files.numbered(self.folder(step), "chunk_", ".bin")

    def write_chunk(self, step: int, index: int, groups: Iterable[EncodedGroup]) -> None:
        frames = (frame for each in groups for frame in (msgspec.msgpack.encode(each.group), each.body))
        commit_frames(self._chunk(step, index), frames)

    def write_seal(self, seal: Seal) -> None:
        files.commit_record(self._seal(seal.step), seal)

    def read_seal(self, step: int) -> Seal:
        seal = files.read_record(self._seal(step), Seal)
        if seal.step != step:
            raise DamagedFileError(f"{self._seal(step)} is damaged: it is the seal of step {seal.step}")
        return seal

    def read_chunk(self, step: int, index: int) -> Iterator[EncodedGroup]:
        """For training, which must not stop for a transcript, since it reads none."""
        return self._read(step, index, None, transcripts=False)

    def read_step(self, step: int, only: Container[int] | None = None) -> Iterator[EncodedGroup]:
        """`only`: the ids of the groups that are wanted. The others' tokens are not read."""
        seal, count = self.read_seal(step), 0
        for index in range(seal.chunks):
            for encoded in self._read(step, index, only, transcripts=True):
                count += 1
                yield encoded
        if only is None:
            self._check_count(seal, count)

    def summaries(self, step: int) -> Iterator[Group]:
        """The groups written for a step so far, without reading their tokens."""
        for index in self.chunks(step):
            with FrameReader(self._chunk(step, index)) as reader:
                while not reader.ended:
                    yield reader.decode(Group)
                    reader.skip()

    def verify(self, step: int, chunks: int | None = None) -> None:
        """Raise `DamagedFileError` unless the step is sealed and whole, or has that many whole `chunks`."""
        seal, frames = self.read_seal(step) if chunks is None else None, 0
        for index in range(seal.chunks if seal else chunks or 0):
            with FrameReader(self._chunk(step, index)) as reader:
                while not reader.ended:
                    reader.read()
                    frames += 1
        if seal:
            self._check_count(seal, frames // 2)

    def _read(self, step: int, index: int, only: Container[int] | None, transcripts: bool) -> Iterator[EncodedGroup]:
        with FrameReader(self._chunk(step, index)) as reader:
            while not reader.ended:
                group = reader.decode(Group)
                if only is not None and group.group_id not in only:
                    reader.skip()
                    continue
                encoded = EncodedGroup(group, reader.read())
                if defect := find_defect(encoded, transcripts):  # no damage, so making the batch again would not help
                    raise RunError(f"{reader.path} holds a group {defect}. Whatever wrote the file is at fault.")
                yield encoded

    def _check_count(self, seal: Seal, found: int) -> None:
        if found != seal.groups:
            raise DamagedFileError(
                f"{self.folder(seal.step)} is damaged: it holds {found} groups, and its seal says {seal.groups}"
            )

    def _seal(self, step: int) -> Path:
        return self.folder(step) / "seal.json"

    def _chunk(self, step: int, index: int) -> Path:
        return self.folder(step) / f"chunk_{index}.bin"
